"""`check` against searches that try everything. CI tries ten times as many policies."""

import itertools
import math
import os
import random

import pytest

import holdoff
from holdoff import Classify, Deadline, Policy, TotalLimit
from holdoff.analysis.check import longest, packing
from tests.analysis.check.brute_force import Histories, random_policy
from tests.analysis.check.replaying import replay

pytestmark = pytest.mark.slow

BATCHES = range(30 if os.environ.get("CI") else 3)


def policies(batch, count=100):
    rng = random.Random(batch)
    return [random_policy(rng) for _ in range(count)]


@pytest.mark.parametrize("batch", BATCHES)
def test_random_policies_agree_and_their_witnesses_replay(batch, monkeypatch):
    for policy in policies(batch):
        report, histories = holdoff.check(policy), Histories(policy)
        retries = histories.longest(lambda delay: 1)
        assert report.bounded == (retries is not None), policy.rules
        assert report.max_attempts == (None if retries is None else retries + 1), policy.rules
        assert report.exact == report.bounded, policy.rules
        assert {cycle.kind for cycle in report.cycles} == histories.endless_kinds(), policy.rules
        replay(policy, report)

        # When two deadlines have passed, the first by name is reported, though the later one decided nothing.
        deadlines = {rule.name for rule in policy.rules if isinstance(rule, Deadline)}
        idle = {note.subject for note in report.warnings if note.code == "idle_rule"}
        assert not (idle - deadlines) & histories.fired, policy.rules

        with monkeypatch.context() as patch:  # the bound must hold with no search to correct it
            patch.setattr(longest, "SEARCH_STEPS", 0)
            hasty = holdoff.check(policy)
        if report.bounded:
            assert hasty.witness_attempts <= report.max_attempts <= hasty.max_attempts, policy.rules
            replay(policy, hasty)


@pytest.mark.parametrize("batch", BATCHES)
def test_no_history_waits_longer_than_the_longest_wait(batch):
    for policy in policies(1000 + batch, count=40):
        if (report := holdoff.check(policy)).bounded:
            assert Histories(policy, draw=1.0).longest(lambda delay: delay) <= report.max_wait, policy.rules


def overlapping_totals(rng, size, limits):
    kinds = ["transient", *(f"k{number}" for number in range(1, size))]
    caps = [(rng.sample(kinds, rng.randint(2, 3)), rng.choice(limits)) for _ in range(rng.randint(3, 8))]
    caps += [([kind], max(limits)) for kind in kinds]
    table = Classify(custom={kind: f"job:{kind}" for kind in kinds[1:]})
    rules = [TotalLimit(limit, only=only, name=f"t{number}") for number, (only, limit) in enumerate(caps)]
    return Policy(table, *rules), kinds, caps


@pytest.mark.parametrize("batch", BATCHES)
def test_overlapping_totals_agree_with_trying_every_mix(batch):
    rng = random.Random(batch)
    for _ in range(30):
        policy, kinds, caps = overlapping_totals(rng, 5, limits=[1, 1, 2, 3, 3])
        mixes = (dict(zip(kinds, counts, strict=True)) for counts in itertools.product(range(4), repeat=5))
        most = max(sum(mix.values()) for mix in mixes if all(sum(map(mix.get, only)) <= cap for only, cap in caps))
        report = holdoff.check(policy)
        assert (report.max_attempts, report.exact) == (most + 1, True), caps
        replay(policy, report)


@pytest.mark.parametrize("batch", BATCHES)
def test_overlapping_totals_of_a_million_are_still_exact(batch):
    rng = random.Random(batch)
    for _ in range(20):
        policy, _, caps = overlapping_totals(rng, 8, limits=[999_999, 1_000_000, 1_000_001, 1_500_001])
        assert holdoff.check(policy).exact, caps


def test_a_packing_that_runs_out_of_pivots_is_an_upper_bound(monkeypatch):
    pairs = itertools.combinations(["transient", "system", "user"], 2)
    rules = [TotalLimit(5, only=pair, name="-".join(pair)) for pair in pairs]
    policy = Policy(Classify(system="signal:*", user="exit:*"), *rules)
    assert holdoff.check(policy).max_attempts == math.floor(3 * 5 / 2) + 1
    monkeypatch.setattr(packing, "MAX_PIVOTS", 1)
    report = holdoff.check(policy)
    assert not report.exact
    assert report.witness_attempts <= 8 <= report.max_attempts
    replay(policy, report)
