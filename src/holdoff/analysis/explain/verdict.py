"""Which pattern decides a failure's kind, and why the others do not."""

import attrs

from holdoff.analysis.explain.settings import pattern_source, pattern_text
from holdoff.analysis.unread import why_unread
from holdoff.config.definition import Definition
from holdoff.core import codes, network, pattern, values
from holdoff.core.classify import is_plain_success, matcher_of
from holdoff.core.decision import DONE, RETRY
from holdoff.core.events import Failed
from holdoff.core.failure import Failure, origin_of
from holdoff.core.matcher import Match
from holdoff.core.pattern import Pattern, Specificity
from holdoff.core.policy import Policy, plan_of
from holdoff.core.state import State
from holdoff.readers.exceptions import read

_HOW_IT_FITS = {
    Specificity.ANYTHING: "it takes what no other pattern matches",
    Specificity.ANY_CLASS: "it covers every python code",
    Specificity.CLASS: "it names the error's class, or a base of it",
    Specificity.NAMESPACE: "it covers every {namespace} code",
    Specificity.STATUS_CLASS: "it covers that class of status",
    Specificity.CODE: "it names the code",
}


@attrs.frozen
class Rival:
    """A pattern that fits the code, and did not decide."""

    pattern: str
    kind: str
    reason: str


@attrs.frozen
class Verdict:
    failure: str
    kind: str
    pattern: str | None
    source: str | None  # of the pattern
    reason: str
    passed_over: tuple[Rival, ...]
    seen_by: tuple[str, ...]  # rules
    decision: str  # if it is the work's first failure
    outcome: str  # the same, in words


def failure_of(error: str | Failure | BaseException, message: str) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, BaseException):
        return read(error)
    if not isinstance(error, str):
        raise TypeError(f"error: {values.shown(error)} is not a code, a Failure or an exception")
    if "~" in error:
        raise ValueError(f"{values.shown(error)} is a pattern; give only the code here, and the message separately")
    outermost, *causes = map(_one_code, error.split(","))
    cause = None
    for code in reversed(causes):
        cause = Failure(code, cause=cause)
    return Failure(outermost, message, cause=cause)


def _one_code(written: str) -> str:
    namespace, name = codes.parse(written)
    codes.refuse_misspelt(namespace, name)
    if "*" in name or Pattern(namespace, name).specificity is Specificity.STATUS_CLASS:
        raise ValueError(f"{values.shown(written)} is a pattern; give one code, such as http:503")
    return f"{namespace}:{name}"


def verdict_on(failure: Failure, policy: Policy, defined: Definition | None) -> Verdict:
    if is_plain_success(policy.classify, failure):
        reason = "a clean exit fails only under the pattern exit:0, and exit:* and * do not cover it"
        return Verdict(str(failure), "success", None, None, reason, (), (), DONE.value, "the work is done")
    matcher = matcher_of(policy.classify)
    match, link = matcher.match(failure)
    low, high = (policy.step(State(), Failed(failure), 0.0, draw)[1] for draw in (lambda: 0.0, lambda: 1.0))
    if low.action is RETRY:
        waits = dict.fromkeys(values.spell(decision.delay or 0.0) for decision in (low, high) if not decision.final)
        outcome = f"it is retried after {' to '.join(waits)}"
    else:
        outcome = f"the policy gives up by rule {low.rule}" if low.rule else "the work is done"
    plan = plan_of(policy).by_kind.get(match.kind)
    return Verdict(
        failure=str(failure),
        kind=match.kind,
        pattern=None if match.pattern is None else pattern_text(match.pattern),
        source=None if match.pattern is None else pattern_source(match.pattern, defined),
        reason=_reason(match, link, failure),
        passed_over=tuple(Rival(str(found), kind, why) for found, kind, why in matcher.passed_over(match, link)),
        seen_by=tuple(rule.name for _, rule in plan.voters) if plan else (),
        decision=low.action.value,
        outcome=outcome,
    )


def _reason(match: Match, link: Failure, failure: Failure) -> str:
    found, reasons = match.pattern, []
    if isinstance(found, Pattern):
        contains = f", and the message contains {found.text!r}" if found.text else ""
        reasons.append(_HOW_IT_FITS[found.specificity].format(namespace=found.namespace) + contains)
    elif found is not None:
        reasons.append("it returned true, and predicates are tried before patterns")
    if not any(link is each for each in failure.chain()) and (fault := network.fault_in(failure)):
        reasons.append(f"{fault.told_by.code} is read as {link.code}")
    elif link is not failure:
        reasons.append(f"the deciding link is {link.code}")
    if match.reason:
        reasons.append(match.reason)
    namespace, _, name = link.code.partition(":")
    if namespace == "python" and origin_of(link) is None and not pattern.classes_named(name)[0].startswith("builtins."):
        reasons.append("a name does not tell a class's bases, and a pattern for one of those may match the real error")
    if origin_of(link) is None and (unread := why_unread(namespace, name)):
        reasons.append(unread)
    return "; ".join(reasons)
