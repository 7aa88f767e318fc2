"""Builds the manual as a web site. `make docs` runs it."""
