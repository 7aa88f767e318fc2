"""Readers turn what went wrong into a `Failure`. They state facts, and import no client library."""
