"""Checks on what a caller says that an attempt costs."""

import math
from typing import Any

from holdoff.core import values
from holdoff.core.gate import label
from holdoff.core.policy import Policy


def cost_under(policy: Policy, value: object) -> float:
    """A cost for attempts that have yet to pass the policy's gates."""
    cost = true_cost(value)
    for gate in policy.gates.values():
        if cost > (most := getattr(gate, "most_cost", math.inf)):
            problem = f"{cost:.12g} could never pass {label(gate)} of policy {policy.name}, whose burst is {most:.12g}"
            raise values.SettingError("cost", problem)
    return cost


def true_cost(value: Any) -> float:
    """A cost of any size: one that is settled has been spent already."""
    try:
        cost = math.nan if isinstance(value, bool | str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        cost = math.nan
    if not 0 <= cost < math.inf:
        raise values.SettingError("cost", f"{values.shown(value)} is {'negative' if cost < 0 else 'not a number'}")
    return cost
