"""A backend controller: it relaunches four real processes under a policy, and may itself be killed at any moment.

Usage: python examples/backend_controller.py examples/retry.toml WORK_DIRECTORY
"""

import asyncio
import logging
import sys
from pathlib import Path

import attrs

import holdoff
from holdoff.adapters.process import ProcessLauncher
from holdoff.adapters.sqlite import SqliteStore

# Printing "working" is progress. The kills stand in for a bad machine (KILL) and for a scheduler (TERM).
JOBS = {
    "never-starts": "kill -KILL $$",
    "keeps-dying": "echo working; sleep 0.4; [ $HOLDOFF_ATTEMPT -gt 6 ] || kill -KILL $$",
    "preempted": "echo working; sleep 0.2; [ $HOLDOFF_ATTEMPT -gt 6 ] || kill -TERM $$",
    "healthy": "echo working; sleep 2",
}


class JobLauncher(ProcessLauncher):
    async def observe(self, key, attempt):
        """Blame the job, and keep how its process ended as the cause."""
        seen = await super().observe(key, attempt)
        if seen and seen.failure:
            return attrs.evolve(seen, failure=holdoff.Failure("job:Stopped", cause=seen.failure))
        return seen


async def main(policy_file, work):
    policy = holdoff.load(policy_file).policy("job")
    work.mkdir(parents=True, exist_ok=True)
    launcher = JobLauncher(
        work / "attempts",
        lambda job: ["sh", "-c", JOBS[job]],
        progress_text="working",
        log=lambda job: work / f"{job}.log",
    )
    async with SqliteStore(work / "jobs.db") as store:
        await store.add(*JOBS)  # a job that is already there keeps its record
        await show(store, "Starting from these records:")
        await holdoff.Reconciler(policy, store=store, launcher=launcher, poll="50ms").run(JOBS)
        await show(store, "All jobs have ended:")


async def show(store, title):
    print(title, flush=True)
    for job in JOBS:
        state = (await store.load(job)).state
        failures = ", ".join(f"{count} {kind}" for kind, count in state.tallies.items()) or "none"
        outcome = state.decision if state.decision.final else f"at attempt {state.attempt}"
        print(f"  {job:<13} failures: {failures:<12} {outcome}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")  # holdoff logs each decision
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
