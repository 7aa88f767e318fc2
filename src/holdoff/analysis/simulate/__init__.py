"""Policies side by side under one workload, in virtual time.

`workloads` holds the settings, and `models` says what becomes of each attempt. `drivers` takes clients
through the real engine, with copies of the real gates. `simulation` joins them, and `report` and `plot` show what
happened.
"""

from holdoff.analysis.simulate.simulation import simulate
from holdoff.analysis.simulate.workloads import Fleet, Outage

__all__ = ["Fleet", "Outage", "simulate"]
