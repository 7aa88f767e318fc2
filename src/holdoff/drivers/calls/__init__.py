"""Drivers with a caller who waits for the result: `retry`, `attempts` and `stream`."""
