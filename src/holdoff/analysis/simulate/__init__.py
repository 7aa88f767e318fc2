"""Policies side by side under one workload, in virtual time.

`workloads` holds the settings, and `models` and `server` say what becomes of each attempt. `drivers` takes clients
through the real engine, with copies of the real gates. `simulation` joins them, and `report` and `plot` show what
happened.
"""
