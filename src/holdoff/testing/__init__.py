"""For testing code that uses holdoff."""

from holdoff.testing.conformance import check_launcher, check_store
from holdoff.testing.gate_conformance import check_gate
from holdoff.testing.memory import MemoryLauncher, MemoryStore
from holdoff.testing.virtual_clock import VirtualClock

__all__ = ["MemoryLauncher", "MemoryStore", "VirtualClock", "check_gate", "check_launcher", "check_store"]
