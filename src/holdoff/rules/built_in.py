"""The built-in rule types, by the names that a policy file gives them."""

from holdoff.core.backoff import Backoff
from holdoff.core.rule import Rule
from holdoff.rules.limits import ConsecutiveLimit, Deadline, TotalLimit, WindowLimit
from holdoff.rules.schedule import Schedule

BUILT_IN: dict[str, type[Rule]] = {
    rule.type_name: rule for rule in (ConsecutiveLimit, TotalLimit, WindowLimit, Deadline, Backoff, Schedule)
}
