"""An operator for test_kopf.py, whose handlers write down each call."""

import asyncio
import os
from pathlib import Path

import kopf

import holdoff
from holdoff.adapters.kopf import retry

RUNS = "holdoff.example.com", "v1", "runs"
POLICY = holdoff.Policy(holdoff.Classify(transient=ConnectionError), holdoff.TotalLimit(2), holdoff.Backoff(0.01))


@kopf.on.login()
def login(**given):
    return kopf.login_with_kubeconfig(**given)


@kopf.on.startup()
def quieten(settings, **_):
    settings.posting.enabled = False


def note(call):
    """How many such calls there have been."""
    with (path := Path(os.environ["CALLS"])).open("a") as log:
        log.write(f"{call}\n")
    return path.read_text().splitlines().count(call)


@kopf.on.create(*RUNS)
@retry(POLICY)
async def created(name, **_):
    count = note(f"created {name}")
    if (name, count) == ("restarts", 2):
        await asyncio.Event().wait()
    if name != "run" and (name, count) != ("recovers", 3):
        raise ConnectionError("https://me:hunter2@service.invalid is down")


@kopf.on.update(*RUNS)
@retry(POLICY)
def updated(name, **_):
    note(f"updated {name}")
    raise ConnectionError


@kopf.timer(*RUNS, interval=0.05, when=lambda name, **_: name == "fails")
@retry(POLICY)
def ticks(name, **_):
    note(f"ticks {name}")
    raise ConnectionError
