"""A signal handler runs on the main thread, in the middle of whatever that was doing. SIGHUP often means reload."""

import logging
import random
import signal

import pytest

import holdoff
from tests.isolation import isolated

pytestmark = pytest.mark.slow

TEXT = """
[policy.default]
total = {0}
classify.transient = ["python:ConnectionError"]
limiter = {{ rate = 1e9, burst = {0}000000 }}
concurrency = {0}
breaker.min_calls = {0}
budget.window = {0}
"""


def total(policy):
    return next(rule.retries for rule in policy.rules if isinstance(rule, holdoff.TotalLimit))


@pytest.mark.parametrize("doing", ["limited calls", "looking policies up", "another reload"])
@isolated
def test_reload_in_a_signal_handler_never_deadlocks(tmp_path, doing):
    path, edits = tmp_path / "retry.toml", 1
    path.write_text(TEXT.format(edits))
    config = holdoff.load(path)
    live = config.live("default")
    work = {
        "limited calls": holdoff.retry(live)(lambda: None),
        "looking policies up": lambda: (config.policy("default"), config.live("default"), config.for_method("/a.B/C")),
        "another reload": config.reload,
    }[doing]

    def edit_and_reload(number, frame):
        nonlocal edits
        edits += 1
        path.write_text(TEXT.format(edits))
        config.reload()

    work()  # imports all that is needed
    signal.signal(signal.SIGALRM, edit_and_reload)
    while (so_far := edits) < 200:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
        while edits == so_far:
            work()
    config.reload()  # the one that the last signal interrupted may have read the older text
    assert total(config.policy("default")) == total(live.current) == edits, "an edit was lost"


@isolated
def test_a_log_handler_may_use_the_config_whose_reload_it_hears_of(tmp_path):
    class Shipper(logging.Handler):
        def emit(self, record):
            totals.append(total(config.policy("default")))

    path, totals = tmp_path / "retry.toml", []
    path.write_text(TEXT.format(1))
    config = holdoff.load(path)
    logging.getLogger().addHandler(Shipper())
    path.write_text("not TOML")
    assert (config.reload(), totals) == (False, [1]), totals
