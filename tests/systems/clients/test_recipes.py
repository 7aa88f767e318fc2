"""The LLM batch on the real openai client, and the transaction on PostgreSQL."""

import contextlib
import os
import runpy
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.processes import wait_until
from tests.servers.postgres import Postgres
from tests.support import ROOT, recipe

EXAMPLES = ROOT / "examples"
PATIENCE = 60


class Service(runpy.run_path(str(EXAMPLES / "llm_server.py"))["ModelServer"]):
    """Records what it is asked, and holds a prompt with the word `slow` until it is released."""

    def __init__(self):
        super().__init__()
        self.asked, self.released = [], threading.Event()

    def answer(self, key, model, prompt):
        self.asked.append((model, prompt))
        if "slow" in prompt:
            self.released.wait(PATIENCE)
        return super().answer(key, model, prompt)


@pytest.fixture
def service():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=(0.01,)).start()
        yield service
        service.released.set()
        service.shutdown()


@pytest.fixture
def start(service, tmp_path):
    def start(prompts, key="made-up"):
        (tmp_path / "prompts.txt").write_text("\n".join(prompts))
        env = os.environ | {"OPENAI_BASE_URL": service.url, "OPENAI_API_KEY": key}
        env |= {f"HOLDOFF_POLICY__{name}__BACKOFF__INITIAL": "10ms" for name in ("MAIN", "SPARE")}
        command = [sys.executable, EXAMPLES / "llm_batch.py", "prompts.txt", "answers.db"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def answers(tmp_path):
    def read():
        with contextlib.closing(sqlite3.connect(tmp_path / "answers.db", timeout=PATIENCE)) as db:
            return dict(db.execute("SELECT prompt, answer FROM batch WHERE answer IS NOT NULL"))

    return read


def test_a_batch_that_is_killed_goes_on_where_it_was(service, start, answers):
    quick, slow = [f"quick {n}" for n in range(20)], [f"slow {n}" for n in range(25)]
    prompts = [*quick, *slow, "hard sums", "forbidden things"]
    first = start(prompts)
    wait_until(lambda: len({prompt for _, prompt in service.asked}) >= 40 and len(answers()) == 20)
    first.kill()
    first.wait()
    assert answers().keys() == set(quick)

    service.asked.clear()
    service.released.set()
    second = start(prompts)
    listing, bar = second.communicate(timeout=PATIENCE)
    assert answers() == {prompt: prompt.upper() for prompt in prompts[:-1]}
    assert {prompt for _, prompt in service.asked} == set(prompts[20:])
    assert {prompt for model, prompt in service.asked if model == "spare-model"} == {"hard sums"}
    assert (second.returncode, "27/27" in bar) == (1, True)
    assert [line.partition("(")[0] for line in listing.splitlines()] == ["failed: forbidden things: BadRequestError"]


def test_a_bad_key_stops_the_batch(service, start, answers):
    process = start([f"prompt {n}" for n in range(2000)], key="wrong")
    _, said = process.communicate(timeout=PATIENCE)
    assert (process.returncode, answers()) == (1, {})
    assert "openai.AuthenticationError" in said
    assert "the batch stopped after" in said
    assert {model for model, _ in service.asked} == {"main-model"}
    assert 20 <= len(service.asked) <= 120


def test_a_transfer_that_loses_a_conflict_begins_again_and_sees_the_new_balance():
    transfer = recipe("transaction").transfer
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with Postgres() as server, psycopg.connect(server.url(), autocommit=True) as db, ThreadPoolExecutor() as threads:
        db.execute("CREATE TABLE accounts AS VALUES ('ann', 100), ('bob', 0)")
        db.execute("ALTER TABLE accounts RENAME column1 TO name; ALTER TABLE accounts RENAME column2 TO balance")
        with db.transaction():
            db.execute("UPDATE accounts SET balance = 70 WHERE name = 'ann'")
            transfers = [threads.submit(transfer, server.url(), "ann", "bob", amount) for amount in (60, 80)]
            wait_until(lambda: db.execute(waiting).fetchone() == (2,))
        assert [type(each.exception(PATIENCE)) for each in transfers] == [type(None), ValueError]
        assert dict(db.execute("SELECT name, balance FROM accounts").fetchall()) == {"ann": 10, "bob": 60}
