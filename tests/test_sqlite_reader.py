"""examples/sqlite_reader, found by its entry point as if it were installed."""

import contextlib
import sqlite3

import pytest

import holdoff
from tests.plugins import install_example
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "sqlite_reader"


@pytest.fixture
def policy(fresh_readers):
    return holdoff.load(EXAMPLE / "retry.toml").policy("write")


@pytest.fixture
def installed(monkeypatch, tmp_path):
    install_example(monkeypatch, tmp_path, EXAMPLE)


@pytest.fixture
def connect(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(
            contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0, isolation_level=None))
        )


def test_a_locked_database_is_retried_and_a_syntax_error_is_not(policy, installed, connect, clock):
    holder, writer, retried = connect(), connect(), []
    holder.execute("BEGIN EXCLUSIVE")

    def unlock(error, decision):
        retried.append(decision.failure.code)
        holder.execute("COMMIT")

    execute = holdoff.retry(policy, on_retry=unlock)(writer.execute)
    execute("CREATE TABLE t (n)")
    with pytest.raises(sqlite3.OperationalError) as raised:
        execute("CREATE TABEL u")
    assert retried == ["sqlite:BUSY"]
    assert (holdoff.why(raised.value).rule, holdoff.why(raised.value).failure.code) == ("fatal", "sqlite:ERROR")


def test_an_error_of_pythons_module_stays_plain(policy, installed):
    assert holdoff.read(sqlite3.ProgrammingError("closed")).code == "python:sqlite3.ProgrammingError"


def test_check_knows_the_namespace(policy, installed):
    assert not holdoff.check(policy).warnings


def test_check_warns_if_the_package_is_missing(policy):
    warnings = holdoff.check(policy).warnings
    assert [(note.code, note.subject) for note in warnings] == [
        ("unread_code", "sqlite:BUSY"),
        ("unread_code", "sqlite:BUSY_SNAPSHOT"),
    ]
