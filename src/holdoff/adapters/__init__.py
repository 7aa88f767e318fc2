"""Adapters join the drivers to other systems. Each module imports its own optional dependency."""
