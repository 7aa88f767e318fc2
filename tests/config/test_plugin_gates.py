"""Gates from other packages, in files and variables."""

import json
import logging
import tomllib
import traceback
from datetime import date, time, timedelta
from pathlib import Path

import attrs
import pytest
from jsonschema import Draft7Validator

import holdoff
from holdoff import ConfigError
from holdoff.config.schema import schema
from tests.config.gate_types import BROKEN, TYPES, Everything, Mode, Pause, Quota, Undecorated, Vault, Watcher
from tests.plugins import install
from tests.support import SAMPLES, from_toml, policy

BASE = '[policy.p]\ntotal = 3\nclassify.transient = ["UNAVAILABLE"]\n'
CHILD = '\n[policy.q]\nextends = "p"\n'
NIGHTLY = '\n[gates.nightly]\ntype = "pause"\nstart = "23:30"\n'
GATE = "HOLDOFF_POLICY__P__GATES__"


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, {"holdoff.gates": TYPES})


@pytest.fixture
def broken(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, {"holdoff.gates": BROKEN}, name="broken")


@pytest.fixture
def gates(tmp_path):
    return lambda text, name="p", **env: dict(from_toml(tmp_path, BASE + text, name, **env).gates)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('gates.pause = "02:00"', {"pause": Pause(time(2))}),
        ('gates.PAUSE = { type = "Pause", start = 02:00:00 }', {"pause": Pause(time(2))}),
        ('gates.Lunch = { type = "pause", start = "12:00" }', {"pause.Lunch": Pause(time(12), name="Lunch")}),
        ("[policy.p.gates.watcher]", {"watcher": Watcher()}),
        ("gates.watcher = true", {"watcher": Watcher()}),
        ('gates.watcher = "unlimited"', {}),
        ('gates.everything = "/a/path"', {"everything": Everything("/a/path")}),
        ('gates.any = "nightly"' + NIGHTLY, {"pause.nightly": Pause(time(23, 30), name="nightly")}),
        ('gates.pause = "pause"\n[gates]\npause = "01:00"', {"pause": Pause(time(1))}),
        ("gates.quota = 5", {"limiter": Quota(5)}),
        ('limiter = { type = "quota", calls = 5 }', {"limiter": Quota(5)}),
        ('limiter = "api"\n[limiter.api]\ntype = "quota"\ncalls = 5', {"limiter": Quota(5, name="api")}),
    ],
)
def test_each_form(gates, text, expected):
    assert gates(text) == expected


def test_a_role_is_the_same_key_under_gates(gates):
    assert gates("limiter = { rate = 1, burst = 7 }" + CHILD + "gates.limiter = 2", "q")["limiter"].burst == 7


def test_a_named_gate_is_shared_and_an_inline_one_is_not(tmp_path):
    (path := tmp_path / "retry.toml").write_text(BASE + 'gates.a = "nightly"\ngates.watcher = {}' + CHILD + NIGHTLY)
    p, q = (policy.gates for policy in map(holdoff.load(path).policy, "pq"))
    assert (p["pause.nightly"] is q["pause.nightly"], p["watcher"] is q["watcher"]) == (True, False)


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ('gates.pause = { start = "01:00", length = 5 }', 'gates.pause = "02:00"', [Pause(time(2), timedelta(0, 5))]),
        ('gates.a = { type = "quota", calls = 1 }', "gates.a = 2", [Quota(2, name="a")]),
        ('gates.a = { type = "quota", calls = 1 }', 'gates.a.type = "watcher"', [Watcher(name="a")]),
        ('gates.a = { type = "quota", calls = 1 }', 'gates.a = "unlimited"', []),
        ('gates.a = "nightly"', 'gates.a = "unlimited"', []),
        ('gates.pause = "nightly"', 'gates.pause = "02:00"', [Pause(time(2))]),
        ('gates.watcher = "unlimited"', "gates.watcher = true", [Watcher()]),
        ("limiter = { rate = 1, burst = 2 }", 'limiter = { type = "quota", calls = 3 }', [Quota(3)]),
        ('limiter = { type = "quota", calls = 3 }', "limiter = 4", [Quota(4)]),
    ],
)
def test_extends(gates, parent, child, expected):
    assert list(gates(parent + CHILD + child + NIGHTLY, "q").values()) == expected


def test_variables_are_read_by_each_settings_type(gates):
    given = {
        "region": ("007", "007"),
        "count": ("-3", -3),
        "ratio": ("250ms", 0.25),
        "strict": ("no", False),
        "patience": ("1m30s", timedelta(seconds=90)),
        "level": ("HIGH", "high"),
        "mode": ("dry-run", Mode.DRY_RUN),
        "ports": ("80, 443", (80, 443)),
        "until": ("2027-01-31", date(2027, 1, 31)),
        "file": ("a/b", Path("a/b")),
        "price": ("1.5", "1.5"),  # its type cannot be resolved, which must not affect the others
        "size": ("12", 12),
    }
    env = {f"{GATE}EVERYTHING__{key.upper()}": text for key, (text, _) in given.items()}
    assert gates("", **env) == {"everything": Everything(**{key: value for key, (_, value) in given.items()})}


def test_variables_define_change_and_turn_off_gates(gates):
    assert gates("", **{f"{GATE}WATCHER": "true"}) == {"watcher": Watcher()}
    assert gates("gates.watcher = {}", **{f"{GATE}WATCHER": "unlimited"}) == {}
    shared = gates('gates.a = "nightly"' + NIGHTLY, HOLDOFF_GATES__NIGHTLY__START="04:00")
    assert shared["pause.nightly"].start == time(4)
    # By name, CALLS comes before TYPE, and must not be dropped with the old type's settings.
    env = {"HOLDOFF_POLICY__P__LIMITER__CALLS": "2", "HOLDOFF_POLICY__P__LIMITER__TYPE": "quota"}
    assert gates("limiter = 1", **env) == {"limiter": Quota(2)}


def test_aliases(gates):
    text = 'limiter = { type = "quota", calls = 1 }\nenv = { N = "limiter.calls", AT = "gates.pause.start" }'
    assert gates(text) == {"limiter": Quota(1)}
    assert gates(text, N="2", AT="03:00") == {"limiter": Quota(2), "pause": Pause(time(3))}
    text = 'env = { N = "gates.a.calls", SORT = "gates.a.type" }'
    assert gates(text, N="2", SORT="quota") == {"limiter": Quota(2, name="a")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gates = 3", "policy.p.gates: expected a table"),
        ("gates.paws = {}", "policy.p.gates.paws: unknown gate type 'paws'; did you mean 'pause'? (a gate that gives"),
        ('gates.paws = "unlimited"', "policy.p.gates.paws: unknown gate type 'paws'"),
        ('gates.a.type = "quot"', "policy.p.gates.a.type: unknown gate type 'quot'; did you mean 'quota'?"),
        ('gates."a b".type = "watcher"', "policy.p.gates.a b: 'a b' is not a name"),
        ("gates.pause = {}", "policy.p.gates.pause: needs a value for 'start'"),
        ("gates.pause.strat = 1", "policy.p.gates.pause.strat: unknown key 'strat'; did you mean 'start'?"),
        ('gates.pause = "25:00"', "policy.p.gates.pause: '25:00' is not a time such as 02:30"),
        ("gates.quota = 2.5", "policy.p.gates.quota: 2.5 is not a whole number"),
        ("gates.quota = true", "policy.p.gates.quota: True is not a number"),
        ("gates.everything.region = 1", "policy.p.gates.everything.region: 1 is not text"),
        ("gates.everything.ratio = nan", "policy.p.gates.everything.ratio: nan is not a number"),
        ("gates.everything.patience = 1e30", "policy.p.gates.everything.patience: 1e+30 is too large"),
        ('gates.everything.level = "hi"', "policy.p.gates.everything.level: unknown value 'hi'; did you mean 'high'?"),
        ('gates.everything.size = "x"', "policy.p.gates.everything.size: invalid literal for int()"),
        ("gates.watcher = 5", "policy.p.gates.watcher: this gate has no settings; write true, or false"),
        ('gates.a = "nitely"' + NIGHTLY, "policy.p.gates.a: unknown gate 'nitely'; did you mean 'nightly'?"),
        ('gates.everything = "us"', "policy.p.gates.everything: unknown gate 'us' (a word here names"),
        ('[gates.2am]\ntype = "watcher"', "gates.2am: a policy would read '2am' as a value"),
        ("[gates.unused]", "gates.unused: unknown gate type 'unused'"),
        (
            'breaker.type = "quota"',
            "policy.p.breaker.type: the gate type 'quota' is not a breaker: its role is limiter",
        ),
        ('[limiter.a]\ntype = "pause"', "limiter.a.type: the gate type 'pause' is not a limiter: its role is pause"),
        (
            "gates.quota = 1\nlimiter = 1",
            "policy.p.gates.quota: a policy takes one limiter, and this one has another at",
        ),
        ('env.A = "gates.pause.strat"', "policy.p.env.A: unknown key 'strat'; did you mean 'start'?"),
        ('env.A = "gates.paws"', "policy.p.env.A: unknown gate type 'paws'"),
        ('gates.a = "nightly"\nenv.A = "gates.a.start"' + NIGHTLY, "policy.p.env.A: this policy shares the gate"),
        ("gates.missing = {}", "policy.p.gates.missing: the gate type 'missing' failed to load from no_such_package"),
        ("gates.rule = {}", "policy.p.gates.rule: the gate type 'rule' is holdoff:TotalLimit, which is not a subclass"),
        ("gates.typed = {}", "policy.p.gates.typed: the gate type 'typed' has a setting called type"),
        ('gates.touchy.where = "converter"', "policy.p.gates.touchy.where: tests.config.gate_types.Touchy raised Key"),
        ('gates.touchy.where = "constructor"', "policy.p.gates.touchy: tests.config.gate_types.Touchy raised OSError"),
    ],
)
def test_a_mistake_is_named(gates, broken, tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        gates(text)
    assert str(caught.value).startswith(f"{tmp_path / 'retry.toml'}: {message}")


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        (f"{GATE}A__START", "this policy shares the gate 'nightly'; set HOLDOFF_GATES__NIGHTLY__START instead"),
        ("HOLDOFF_GATES__NITELY__START", "unknown gate 'nitely'; did you mean 'nightly'?"),
    ],
)
def test_a_mistake_in_a_variable_is_named(gates, variable, message):
    with pytest.raises(ConfigError, match=f"^{variable}: .*{message}"):
        gates('gates.a = "nightly"' + NIGHTLY, **{variable: "01:00"})


class File:
    def __init__(self, path, text):
        self.path = path
        path.write_text(BASE + text)
        self.config = holdoff.load(path)

    def edit(self, text):
        self.path.write_text(BASE + text)
        return self.config.reload()


def test_a_reload_keeps_the_counts_unless_the_type_changes(tmp_path):
    text = 'gates.a = {{ type = "{}" }}\ngates.quota = {}\ngates.b = "nightly"' + NIGHTLY + "length = {}"
    file = File(tmp_path / "retry.toml", text.format("watcher", 1, 1))
    live = file.config.live("p")
    holdoff.retry(live)(lambda: None)()
    assert file.edit(text.format("everything", 2, 3))
    gates = live.current.gates
    assert {place: gate.seen for place, gate in gates.items()} == {"everything.a": 0, "limiter": 1, "pause.nightly": 1}
    assert (gates["limiter"].calls, gates["pause.nightly"].length) == (2, timedelta(seconds=3))


TOUCHY = 'concurrency = {0}\ngates.quota = {0}\ngates.touchy.where = "{1}"'


@pytest.mark.parametrize("where", ["converter", "constructor", "retuned"])
def test_a_plug_in_that_raises_makes_a_bad_edit_and_nothing_changes(tmp_path, caplog, where):
    file = File(tmp_path / "retry.toml", TOUCHY.format(1, "nowhere"))
    before = (live := file.config.live("p")).current
    assert (file.edit(TOUCHY.format(2, where)), file.config.reload()) == (False, False)
    assert live.current is before is file.config.policy("p")
    gates = before.gates
    assert (gates["concurrency"].limit, gates["limiter"].calls, gates["touchy"].where) == (1, 1, "nowhere")
    assert [(each.levelno, "touchy" in each.message) for each in caplog.records] == [(logging.ERROR, True)]
    assert (file.edit(TOUCHY.format(3, "nowhere")), gates["concurrency"].limit) == (True, 3)


def test_a_grpc_methods_policy_is_followed_as_a_live_one_is(tmp_path):
    text = TOUCHY + '\n[policy.default]\nextends = "p"'
    file = File(tmp_path / "retry.toml", text.format(1, "nowhere"))
    before = file.config.for_method("/a.B/C")
    assert not file.edit(text.format(2, "retuned"))
    assert file.config.for_method("/a.B/C") is before


def test_a_gate_that_nothing_followed_and_that_raises_later_is_replaced(tmp_path, caplog):
    file = File(tmp_path / "retry.toml", TOUCHY.format(1, "nowhere"))
    before = file.config.policy("p").gates
    assert file.edit(TOUCHY.format(2, "retuned"))
    after = file.config.policy("p").gates
    assert (after["limiter"] is before["limiter"], after["limiter"].calls) == (True, 2)
    assert (before["touchy"].where, after["touchy"].where) == ("nowhere", "retuned")
    assert "the gate touchy raised RuntimeError: busy" in caplog.text


def test_a_reload_that_interrupts_a_gate_follows_it_and_can_still_be_refused(tmp_path):
    @attrs.define
    class Interrupted(holdoff.Gate):
        def admit(self, request, now):
            results.append(file.edit(edit))  # as a signal handler would
            return holdoff.Permit()

    file, results = File(tmp_path / "retry.toml", TOUCHY.format(1, "nowhere")), []
    live = file.config.live("p")
    for edit in (TOUCHY.format(2, "nowhere"), TOUCHY.format(3, "retuned")):  # noqa: B007
        holdoff.retry(policy(Interrupted(), live.current.gates["limiter"]))(lambda: None)()
        assert (results.pop(), live.current.gates["limiter"].calls) == (False, 2)


def test_explain_gives_each_setting_with_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = 'gates.a = "nightly"\ngates.watcher = true\ngates.everything.mode = "dry_run"\ngates.quota = "unlimited"'
    Path("retry.toml").write_text(BASE + text + NIGHTLY)
    explanation = holdoff.explain("p", config="retry.toml", env={"HOLDOFF_GATES__NIGHTLY__LENGTH": "90m"})
    everything, pause, watcher, _, quota = explanation.to_dict()["gates"]
    assert (pause["name"], pause["type"]) == ("pause.nightly", "pause")
    assert pause["summary"].endswith('"Rests once a day." Policies that name it share it; this one does in retry.toml.')
    assert [tuple(setting.values()) for setting in pause["settings"]] == [
        ("type", "pause", "pause", "retry.toml"),
        ("start", "23:30:00", "23:30:00", "retry.toml"),
        ("length", 5400, "1h30m", "HOLDOFF_GATES__NIGHTLY__LENGTH"),
        ("per_group", False, "false", "default"),
    ]
    assert watcher["summary"].endswith('"Sees every attempt."')
    assert [setting["name"] for setting in watcher["settings"]] == ["per_group"]
    assert {"name": "mode", "value": "dry_run", "text": "dry_run", "source": "retry.toml"} in everything["settings"]
    assert (quota["name"], quota["summary"]) == ("quota", "Turned off.")
    assert "hunter2" not in str(explanation)


def test_explain_takes_a_plug_in_from_python():
    (gate,) = holdoff.explain(policy(Everything(count=1), budget=False)).to_dict()["gates"]
    assert [setting["name"] for setting in gate["settings"] if setting["source"] != "default"] == ["count"]


def test_the_schema_has_the_installed_types_and_reports_broken_ones(broken, gates):
    with pytest.warns(UserWarning, match="left out of the schema: the gate type") as warned:
        printed = json.dumps(schema(), allow_nan=False)
    assert (len(warned), "hunter2" in printed, "Calls a day." in printed) == (len(BROKEN), False, True)
    Draft7Validator.check_schema(json.loads(printed))
    validator = Draft7Validator(json.loads(printed))
    validator.validate(tomllib.loads((SAMPLES / "policy-gates-v1.toml").read_text()))
    good = 'gates.everything = { count = -1, ratio = "2s", strict = true, patience = "1m", mode = "fast", ports = [1] }'
    assert gates(good)
    validator.validate(tomllib.loads(BASE + good))
    for bad in [
        "gates.pause.strat = 1",
        'gates.a.type = "paws"',
        'gates.a = { type = "quota", start = "02:00" }',
        "gates.quota.calls = 2.5",
        'gates.everything.level = "hi"',
        'gates.pause.length = "long"',
        'breaker.type = "quota"',
        '[limiter.a]\ntype = "pause"',
        "[gates.a]\nnothing = 1",
    ]:
        assert not validator.is_valid(tomllib.loads(BASE + bad)), bad


@pytest.fixture
def more(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, {"holdoff.gates": {"vault": Vault, "undecorated": Undecorated}}, name="more")


@pytest.mark.parametrize("setting", ["pin", "token"])
def test_an_error_does_not_quote_a_hidden_setting(gates, more, setting):
    text = f'gates.vault.{setting} = "hunter2"'
    with pytest.raises(ConfigError, match=f"gates.vault.{setting}: not a valid value") as caught:
        gates(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_variable_gives_a_dict_as_json(gates, more):
    assert gates("", **{GATE + "VAULT__SHARES": '{"gold": 7}'})["vault"].shares == {"gold": 7}
    with pytest.raises(ConfigError, match="not a JSON object"):
        gates("", **{GATE + "VAULT__SHARES": "gold=7"})


def test_a_gate_that_lacks_its_decorator_is_told_so(gates, more):
    with pytest.raises(ConfigError, match=r"needs @attrs\.define"):
        gates("gates.undecorated.limit = 2")
    with pytest.raises(TypeError, match=r"Undecorated needs @attrs\.define"):
        policy(Undecorated())
