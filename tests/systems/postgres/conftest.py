import asyncio
import itertools
import os

import psycopg
import pytest

from holdoff.adapters.postgres import PostgresStore
from tests.servers.postgres import Postgres

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        patch.setenv("PGPASSFILE", "/no/such/file")
        with Postgres() as server:
            yield server


@pytest.fixture
def url(server):
    """Of a schema that is this test's own."""
    with psycopg.connect(server.url(), autocommit=True) as db:
        db.execute(f"CREATE SCHEMA {(schema := f'test_{next(NUMBERS)}')}")
    return f"{server.url()}?options=-csearch_path%3D{schema}"


@pytest.fixture
def sql(url):
    def execute(statement):
        with psycopg.connect(url, autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    return execute


@pytest.fixture
def store(url):
    yield (store := PostgresStore(url, timeout=60))
    asyncio.run(store.close())
