"""Policies side by side under one workload, in virtual time.

`workloads` holds the settings, and `models` says what becomes of each attempt. `process` and `drivers` take
clients through the real step and copies of the real gates. `engine` joins them, and `report` and `plot` show
what happened.
"""

from holdoff.analysis.simulate.engine import simulate
from holdoff.analysis.simulate.workloads import Fleet, Outage

__all__ = ["Fleet", "Outage", "simulate"]
