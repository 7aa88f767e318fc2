"""A `Reconciler`'s store in PostgreSQL, which any number of machines may share."""

from holdoff.adapters.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
