"""The step and its data. Nothing here reads a clock, waits, logs or does I/O."""
