"""`explain`: a policy in words, with where each setting came from."""

from collections.abc import Mapping

from holdoff.analysis.explain import settings
from holdoff.analysis.explain.report import Explanation
from holdoff.analysis.explain.standing import standing_of
from holdoff.analysis.explain.verdict import failure_of, verdict_on
from holdoff.analysis.explain.waits import wait_tables
from holdoff.config.load import Path, open_catalog
from holdoff.core.failure import Failure
from holdoff.core.policy import PolicySource
from holdoff.core.state import State
from holdoff.drivers.arguments import source_of


def explain(
    policy: PolicySource | str,
    *,
    config: Path | None = None,
    env: Mapping[str, str] | None = None,
    error: str | Failure | BaseException | None = None,
    message: str = "",
    state: State | None = None,
    now: float | None = None,
) -> Explanation:
    """Say what a policy does. Print the result, or call its `to_dict`. No gate is used, and no server contacted.

    A name is loaded from `config` and `env` as `load` would, and only then are the settings' sources known.
    With `error` (a code and its `message`, a `Failure` or an exception) it says which pattern matches and why.
    With `state` it says how near each limit is at `now`.
    """
    if isinstance(policy, str):
        current, defined = open_catalog(config, env).build(policy)
    elif config is None and env is None:
        current, defined = source_of(policy).current, None
    else:
        raise TypeError("config= and env= go with a policy's name, not with a Policy")
    if message and not isinstance(error, str):
        raise TypeError("message= goes with error=CODE")
    return Explanation(
        policy=current.name,
        source=defined.home.origin if defined else None,
        kinds=settings.kinds(current, defined),
        rules=settings.rules(current, defined),
        options=settings.options(current, defined),
        gates=settings.gates(current, defined),
        waits=wait_tables(current),
        error=None if error is None else verdict_on(failure_of(error, message), current, defined),
        state=None if state is None else standing_of(state, current, now),
    )
