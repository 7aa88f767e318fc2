"""Several processes behind one shared limiter."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def run_fleet(url, *, rate, burst, seconds, skews=(0,) * 8):
    """For each process, when it asked for each token and when it got it. Half are sync and half async."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        config = Path(folder, "retry.toml")
        config.write_text(
            f'[limiter.api]\nrate = {rate}\nburst = {burst}\nurl = "{url}"\ntimeout = "20s"\n'
            '[policy.p]\nextends = "grpc"\nlimiter = "api"\n'
        )
        clients = []
        for number, skew in enumerate(skews):
            mode = "async" if number % 2 else "sync"
            command = [sys.executable, Path(__file__).with_name("client.py"), config, mode, str(seconds), str(skew)]
            clients.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            stack.enter_context(clients[-1])
            stack.callback(clients[-1].kill)
        assert [client.stdout.readline() for client in clients] == ["ready\n"] * len(clients)
        for client in clients:
            client.stdin.close()  # the starting signal
        return [json.loads(client.stdout.read()) for client in clients]


def worst_excess(grants, rate):
    """The most tokens, beyond what `rate` earns, that were both asked for and granted within any one interval.

    A process that is woken late cannot raise this, so a loaded machine does not matter.
    """
    by_grant = sorted(grants, key=lambda grant: grant[1])
    return max(
        count - rate * (granted - start)
        for start, _ in grants
        for count, granted in enumerate((granted for asked, granted in by_grant if asked >= start), 1)
    )
