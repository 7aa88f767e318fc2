"""A holdoff gate that holds launches back during a daily maintenance window."""

from datetime import UTC, datetime, time, timedelta

import attrs

import holdoff

DAY = timedelta(days=1)


@attrs.define
class MaintenanceWindow(holdoff.Gate):
    """Starts no attempt during a daily window. Those that are already running go on.

    The fields are its settings. holdoff reads them from TOML and variables by their types.
    """

    start: time = attrs.field(metadata={"doc": "When the window begins, in UTC unless it has an offset."})
    length: timedelta = attrs.field(
        default=timedelta(hours=1),
        validator=[attrs.validators.ge(timedelta(0)), attrs.validators.lt(DAY)],
        metadata={"doc": "How long it lasts."},
    )

    def admit(self, request: holdoff.Request, now: float) -> holdoff.Permit | holdoff.Wait:
        # Not datetime.now(): the request's time follows a virtual clock and a simulation too.
        left = self.time_left(datetime.fromtimestamp(request.utc(), UTC))
        if left and not request.running:
            return holdoff.Wait(left)
        return holdoff.Permit()

    def time_left(self, moment: datetime) -> timedelta:
        """How much of the window is still to come. Zero outside it."""
        start = datetime.combine(moment.date(), self.start, self.start.tzinfo or UTC)
        since_start = (moment - start) % DAY  # the latest start may have been yesterday's
        return max(self.length - since_start, timedelta(0))
