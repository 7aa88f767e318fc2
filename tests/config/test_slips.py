"""Slips in typed variables are read as they were meant, or are refused with their cause."""

import pytest

import holdoff
from holdoff import ConfigError, Failure

ROLES = {"limiter": 5, "budget": 0.1, "breaker": 0.5, "concurrency": 3, "hedge": "1s"}


def load(settings=None, shared=None, **variables):
    tables = {"policy": {"p": {"extends": "http", **(settings or {})}}, **(shared or {})}
    env = {f"HOLDOFF_POLICY__P__{key.upper()}": value for key, value in variables.items()}
    return holdoff.load(tables, env=env).policy("p")


@pytest.mark.parametrize(
    "text", ["service:A,service:B", "service:A\nservice:B\n", '"service:A", "service:B"', "'service:A, service:B'"]
)
def test_ways_to_write_a_list(text):
    assert load(classify__user=text) == load({"classify": {"user": ["service:A", "service:B"]}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("service:A service:B", "is several patterns"),
        ("service:A;service:B", "is several patterns"),
        ("pod:Evicted | UNAVAILABLE", "is several patterns"),
        ("UNAVAILABLE ABORTED DATA_LOSS", "is several patterns"),
        ("http:500 http:502 ~ gateway", "is several patterns"),
        ("service:A  # seen in May", "has a comment in it"),
    ],
)
def test_a_pattern_that_would_never_match_is_refused(text, cause):
    with pytest.raises(ConfigError, match=f"CLASSIFY__USER: .*{cause}"):
        load(classify__user=text)
    with pytest.raises(ConfigError, match=f"classify.user: .*{cause}"):
        load({"classify": {"user": [text]}})


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("service:Service Unavailable", Failure("service:Service Unavailable")),
        ("grpc: NOT FOUND", Failure("grpc:NOT_FOUND")),
        ("exit:1 ~ http:500 http:502 #3", Failure("exit:1", "got http:500 http:502 #3")),
    ],
)
def test_a_pattern_may_have_spaces(text, failure):
    assert load(classify__user=text).classify.kind(failure) == "user"


@pytest.mark.parametrize("word", ["false", "Off", "no", '"false"'])
@pytest.mark.parametrize("role", ROLES)
def test_a_word_for_false_turns_a_gate_off(role, word):
    assert role in load({role: ROLES[role]}).gates
    assert role not in load({role: ROLES[role]}, **{role: word}).gates
    assert role not in load({role: "api"}, {role: {"api": ROLES[role]}}, **{role: word}).gates
    assert role not in load({role: False}).gates


def test_a_gate_cannot_be_named_as_a_switch():
    with pytest.raises(ConfigError, match=r"limiter\.off: a policy would read 'off' as a value"):
        load(shared={"limiter": {"off": 5}})


@pytest.mark.parametrize("text", ["100 per second", "6000 Per min", "100 / s", "1000 per 10s"])
def test_ways_to_write_a_rate(text):
    assert load(limiter=text).gates["limiter"].rate == 100


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("breaker", "true", "give its failure_rate, or a table of settings"),
        ("limiter", "on", "give its rate"),
        ("limiter", "100 req/s", "is not a rate like 100/s"),
        ("limiter", "100 a second", "is not a rate like 100/s"),
        ("limiter", "100rps", r"names a \[limiter.NAME\] table; write a rate as 100/s"),
        ("breaker", "none", "write false for none"),
        ("concurrency", "10 # slots", "is not a number"),
    ],
)
def test_a_gates_bad_value_is_refused_with_what_to_write(key, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load(**{key: text})


@pytest.mark.parametrize("empty", ['""', "' '"])
def test_empty_quotes_count_as_not_set(empty):
    assert load(classify__transient=empty, total=empty) == load()
    tables = {"policy": {"p": {"extends": "http", "env": {"CODES": "classify.transient"}}}}
    assert holdoff.load(tables, env={"CODES": empty}).policy("p") == load()
    assert holdoff.load(env={"HOLDOFF_CONFIG": empty}).names == []


@pytest.mark.parametrize("form", ['"{}/r.toml"', " '{}/r.toml' ", "~/r.toml"])
def test_a_path_that_no_shell_has_read(tmp_path, monkeypatch, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "r.toml").write_text('[policy.a]\nextends = "http"')
    assert holdoff.load(env={"HOLDOFF_CONFIG": form.format(tmp_path)}).names == ["a"]


@pytest.mark.parametrize("name", ["HOLDOFF_CONFIG_FILE", "HOLDOFF_CONFIG_PATH", "holdoff_config"])
def test_another_name_for_the_files_variable_gets_a_warning(name):
    with pytest.warns(UserWarning, match=f"{name} is ignored: .* is HOLDOFF_CONFIG"):
        holdoff.load(env={name: "retry.toml"})
