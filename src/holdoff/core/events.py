"""What can happen to a piece of work. An event that carries its attempt number is safe to repeat."""

import attrs

from holdoff.core import values
from holdoff.core.failure import Failure


def _attempt_number(value: int | None) -> int | None:
    return None if value is None else int(values.named("attempt", values.positive_count)(value))


@attrs.frozen
class Started:
    """An attempt was launched. That is never progress."""

    attempt: int | None = attrs.field(default=None, converter=_attempt_number)


@attrs.frozen
class Progress:
    """An attempt did real work: a pod ran, a stream gave an item."""

    attempt: int | None = attrs.field(default=None, converter=_attempt_number)


@attrs.frozen
class Failed:
    """An attempt failed. Without a number it always counts."""

    failure: Failure = attrs.field(validator=attrs.validators.instance_of(Failure))
    attempt: int | None = attrs.field(default=None, converter=_attempt_number)


@attrs.frozen
class Succeeded:
    """An attempt finished the work."""

    attempt: int | None = attrs.field(default=None, converter=_attempt_number)


@attrs.frozen
class Aborted:
    """The work is no longer wanted. It is never a repeat."""

    attempt: int | None = attrs.field(default=None, converter=_attempt_number)


Event = Started | Progress | Failed | Succeeded | Aborted
