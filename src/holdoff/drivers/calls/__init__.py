"""Drivers with a caller who waits for the result: `retry`, `call`, `acall`, `attempts` and `stream`."""
