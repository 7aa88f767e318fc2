"""Which pattern decides, among causes and groups."""

import pytest

from holdoff import (
    Classify,
    Failure,
    read,
)
from holdoff.core.classify import matcher_of
from holdoff.core.failure import Origin, as_read
from holdoff.core.pattern import class_names
from tests.support import error


@pytest.mark.parametrize(("number", "is_status"), [(99, False), (100, True), (599, True), (600, False)])
def test_a_bare_number_gets_a_hint_only_if_it_could_be_an_http_status(number, is_status):
    with pytest.raises(ValueError, match="is not a pattern") as refusal:
        Classify(transient=number)
    assert (f"did you mean 'http:{number}'?" in str(refusal.value)) == is_status


def test_a_code_that_was_seen_alone_still_yields_to_a_fatal_cause():
    table = Classify(transient="python:OSError", fatal="x:fatal")
    alone, caused = Failure("python:OSError"), Failure("python:OSError", cause=Failure("x:fatal"))
    assert [table.kind(each) for each in (alone, caused, alone)] == ["transient", "fatal", "transient"]


def test_a_match_on_a_wrapper_stands_unless_a_pattern_names_a_leaf_of_its_group():
    table, wrapper = Classify(transient=ConnectionError, fatal=KeyError, success=FileExistsError), ConnectionError()
    for leaf, kind in ((ValueError(), "transient"), (KeyError(), "fatal"), (FileExistsError(), "fatal")):
        wrapper.__cause__ = ExceptionGroup("tries", [ValueError(), leaf])
        assert table.kind(read(wrapper)) == kind


@pytest.mark.parametrize(
    ("blamed", "excused"),
    [
        ("zealous", "user"),
        ("user", "system"),
        ("system", "transient"),
        ("transient", "throttled"),
        ("throttled", "preempted"),
    ],
)
def test_a_mixed_group_takes_the_kind_that_is_most_to_blame(blamed, excused):
    built_in = {kind: f"x:{kind}" for kind in ("user", "system", "transient", "throttled", "preempted")}
    table = Classify(**built_in, custom={"zealous": "x:zealous"})
    for kinds in ((blamed, excused), (excused, blamed)):
        assert table.kind(read(ExceptionGroup("both", [error(f"x:{kind}") for kind in kinds]))) == blamed


@pytest.mark.parametrize(
    ("winner", "loser", "reason"),
    [
        ("http:*", "* ~ reset by", "* applies only if nothing else matches"),
        ("* ~ reset by", "* ~ reset", "the longer text wins"),
        ("http:* ~ reset by", "http:503 ~ reset", "the longer text wins"),
        ("OSError ~ reset", "http:503", "a pattern with text beats one without"),
        ("http:503", "http:5xx", "the more exact pattern wins"),
        ("OSError", "python:*", None),
        ("http:*", "OSError", "a protocol's code beats a class"),
        ("ConnectionError", "OSError", "the nearer class wins"),
        ("http:*", "http:503 ~ refused", "the message does not contain 'refused'"),
        ("http:503", "http:404", None),
    ],
)
def test_the_matcher_says_why_each_other_pattern_that_fits_lost(winner, loser, reason):
    winner, loser = (f"python:{text}" if "Error" in text else text for text in (winner, loser))
    failure = as_read("http:503", "reset by peer", Origin(class_names(ConnectionError)))
    matcher = matcher_of(Classify(transient=winner, fatal=loser))
    match, link = matcher.match(failure)
    assert str(match.pattern) == winner
    lost = [(str(found), kind, why) for found, kind, why in matcher.passed_over(match, link)]
    assert lost == ([(loser, "fatal", reason)] if reason else [])
