"""A list of patterns can add to an inherited one, and `check` says what replacing one has cost."""

import json
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

import holdoff
from holdoff import ConfigError, Failure
from holdoff.cli import main
from holdoff.config.schema import schema

PARENT = """
[policy.parent]
total = 3
classify.success = ["ALREADY_EXISTS"]
classify.fatal = ["ABORTED", "NOT_FOUND", "http:404"]
classify.transient = ["grpc:*"]
classify.custom.flaky = ["exit:75"]

[policy.child]
extends = "parent"
"""
FATAL = "HOLDOFF_POLICY__CHILD__CLASSIFY__FATAL"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(child, parent=PARENT):
    Path("retry.toml").write_text(parent + child, "utf-8")
    return "retry.toml"


def kinds(child, codes, name="child", **env):
    classify = holdoff.load(write(child), env=env).policy(name).classify
    return [classify.kind(Failure(code)) for code in codes.split()]


@pytest.mark.parametrize(
    ("child", "env"),
    [
        ('classify.fatal = ["...", "INTERNAL"]', {}),
        ('classify.fatal = ["INTERNAL", " ... "]', {}),
        ('classify.fatal = ["\N{HORIZONTAL ELLIPSIS}", "INTERNAL"]', {}),
        ("", {FATAL: "..., INTERNAL"}),
        ("", {FATAL: '["...", "INTERNAL"]'}),
        ('classify.fatal = ["...", "INTERNAL"]', {FATAL: "..."}),
        ('env.MORE = "classify.fatal"', {"MORE": "...,INTERNAL"}),
    ],
)
def test_a_list_with_dots_adds_to_the_inherited_one(child, env):
    assert kinds(child, "INTERNAL ABORTED NOT_FOUND UNKNOWN", **env) == ["fatal", "fatal", "fatal", "transient"]
    assert kinds(child, "INTERNAL", name="parent", **env) == ["transient"]


def test_a_plain_list_replaces_even_what_was_added():
    added = 'classify.fatal = ["...", "INTERNAL"]'
    assert kinds(added, "INTERNAL ABORTED UNKNOWN", **{FATAL: "UNKNOWN"}) == ["transient", "transient", "fatal"]


def test_adding_a_pattern_takes_it_from_the_kind_that_had_it():
    child = 'classify.custom.flaky = ["...", "aborted"]\nclassify.fatal = ["...", "INTERNAL"]'
    assert kinds(child, "ABORTED exit:75 NOT_FOUND") == ["flaky", "flaky", "fatal"]


def test_a_kind_that_the_parent_does_not_list_can_be_added_to():
    assert kinds('classify.throttled = ["...", "http:429"]', "http:429") == ["throttled"]


def test_dots_in_a_policy_that_inherits_nothing_are_refused():
    with pytest.raises(ConfigError, match=r"policy\.p\.classify\.fatal: .* is extends missing"):
        holdoff.load(write('[policy.p]\ntotal = 1\nclassify.fatal = ["...", "INTERNAL"]', parent=""))


def test_the_schema_allows_dots():
    Draft7Validator(schema()).validate(tomllib.loads(PARENT + 'classify = { fatal = ["..."], custom.a = "..." }'))


def test_explain_gives_each_pattern_its_own_source():
    told = holdoff.explain("child", config=write(""), env={FATAL: "...,INTERNAL,ABORTED"})
    (fatal,) = [kind for kind in told.to_dict()["kinds"] if kind["name"] == "fatal"]
    assert dict(zip(fatal["patterns"], fatal["sources"], strict=True)) == {
        "grpc:NOT_FOUND": "retry.toml",
        "http:404": "retry.toml",
        "grpc:INTERNAL": FATAL,
        "grpc:ABORTED": FATAL,
    }
    assert f"grpc:NOT_FOUND, http:404\n    and also ({FATAL})\n      grpc:INTERNAL, grpc:ABORTED\n" in str(told)


@pytest.fixture
def warned(capsys):
    def check(child, parent=PARENT):
        assert main(["check", write(child, parent), "child", "--json"]) == 0
        notes = json.loads(capsys.readouterr().out)["child"]["warnings"]
        return {note["subject"]: note["text"] for note in notes if note["code"] == "dropped_pattern"}

    return check


@pytest.mark.parametrize(
    ("child", "patterns"),
    [
        ('classify.fatal = ["INTERNAL"]', ["grpc:ABORTED", "grpc:NOT_FOUND"]),  # nothing retries the 404
        ('classify.fatal = ["NOT_FOUND"]', ["grpc:ABORTED"]),
        ("classify.success = []", ["grpc:ALREADY_EXISTS"]),
        ('classify = { fatal = [], user = ["ABORTED", "NOT_FOUND", "http:4xx"] }', ["http:404"]),
        ('classify = { fatal = [], transient = ["UNAVAILABLE"] }', []),
        ('classify.fatal = ["...", "INTERNAL"]', []),
        ('classify.transient = ["...", "ABORTED"]', []),
    ],
)
def test_check_warns_of_each_dropped_pattern_whose_failures_are_now_retried(warned, child, patterns):
    assert list(warned(child)) == patterns


def test_check_names_the_list_and_the_cure_for_a_shipped_parent(warned):
    text = warned('[policy.child]\nextends = "flyte-sdk"\nclassify.fatal = "http:418"', "")["grpc:INVALID_ARGUMENT"]
    assert text.startswith("retry.toml: policy.child.classify.fatal replaces the inherited list")
    assert 'is no longer fatal, and is retried as transient. Add "..."' in text


def test_check_names_a_variable_that_replaces_a_list(warned, monkeypatch):
    monkeypatch.setenv(FATAL, "NOT_FOUND")
    assert warned("")["grpc:ABORTED"].startswith(FATAL)


@pytest.mark.parametrize(
    ("fatal", "transient"),
    [
        ("grpc:* ~ too large", "INTERNAL"),
        ("python:PermissionError", "python:OSError"),
        ("python:vendor.BadCertificate", "python:vendor.ConnectError"),
        ("timeout:attempt", "INTERNAL"),
    ],
)
def test_check_finds_the_less_obvious_ways_to_be_retried(warned, fatal, transient):
    parent = f'[policy.parent]\ntotal = 1\nclassify = {{ fatal = "{fatal}", transient = "{transient}" }}\n'
    assert list(warned('[policy.child]\nextends = "parent"\nclassify.fatal = []', parent)) == [fatal]
