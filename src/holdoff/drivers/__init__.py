"""Drivers own the clock and the waiting. All of them take their decisions from the one step."""
