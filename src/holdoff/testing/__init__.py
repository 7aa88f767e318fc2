"""For testing code that uses holdoff."""

from holdoff.testing.virtual_clock import VirtualClock

__all__ = ["VirtualClock"]
