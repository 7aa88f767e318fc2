"""What multiplies a policy's attempts: its hedge, and the policies that each of its attempts runs the whole of."""

import itertools
import math
from collections.abc import Sequence

from holdoff.analysis.check.adversary import Adversary
from holdoff.analysis.check.report import Note, Report
from holdoff.analysis.words import counted
from holdoff.core.classify import ENDING, matcher_of
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy
from holdoff.gates.hedge import Hedge


def sends_per_attempt(policy: Policy) -> int:
    """The most sends in one attempt. The hedge's budget is ignored, since one key may spend all that it has saved."""
    return 1 + hedge.copies if isinstance(hedge := policy.gates.get("hedge"), Hedge) else 1


def stack(policies: Sequence[Policy], reports: Sequence[Report]) -> Report:
    """The report on policies that wrap each other, outermost first. It counts the calls to the bottom service."""
    name = ",".join(policy.name for policy in policies)
    problems = tuple(f"{report.name}: {problem}" for report in reports for problem in report.problems)
    counts = [report.max_sends for report in reports if report.max_sends is not None]
    if len(counts) < len(reports):
        unbounded = " and ".join(report.name for report in reports if not report.bounded)
        note = Note("layers", name, f"No bound is known on the calls to the bottom service, as {unbounded} has none.")
        bounded = False if any(report.bounded is False for report in reports) else None
        return Report(name=name, bounded=bounded, warnings=(note,), problems=problems)

    calls = math.prod(counts)
    text = (
        f"The layers multiply: {' x '.join(f'{count:,}' for count in counts)} = {calls:,} calls to the bottom service."
    )
    stopping = [_stops_after(outer, inner) for outer, inner in itertools.pairwise(policies)]
    # A layer that never retries the next one still hedges it.
    layers = zip(policies, counts, [*stopping, False], strict=True)
    in_process = math.prod(sends_per_attempt(policy) if stops else count for policy, count, stops in layers)
    if in_process < calls:
        text += f" Within one process, `gave_up:` patterns cut that to {counted(in_process, 'call')}."
    else:
        text += ' Within one process, fatal = ["gave_up:*"] in an outer layer with no time-outs prevents that.'
    warnings = (Note("layers", name, text),) if calls > max(counts) else ()
    return Report(name=name, bounded=True, max_attempts=calls, max_sends=calls, warnings=warnings, problems=problems)


def _stops_after(outer: Policy, inner: Policy) -> bool:
    """Whether the outer policy never retries the inner one. The `gave_up:` link does not cross a network."""
    if outer.attempt_timeout or outer.progress_timeout:  # it can cut the inner one short, and start it again
        return False
    classify = Adversary(outer).policy.classify
    messages = {"", *(pattern.text for pattern in matcher_of(classify).patterns if pattern.namespace == "gave_up")}
    matches = [matcher_of(classify).match(Failure(f"gave_up:{inner.name}", message))[0] for message in messages]
    return all(match.kind in ENDING and getattr(match.pattern, "namespace", "") == "gave_up" for match in matches)
