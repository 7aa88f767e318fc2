"""Policies from TOML files and environment variables."""
