"""How large a failure may be. A larger one is fatal, since the part that is not looked at might forbid a retry."""

from holdoff.core.failure import MAX_CAUSES, Failure, origin_of

MAX_LEAVES = 10_000  # of all its exception groups together
TOO_DEEP = Failure("oversized:chain", f"it has more than {MAX_CAUSES} nested causes")
TOO_WIDE = Failure("oversized:group", f"its groups hold more than {MAX_LEAVES:,} exceptions")


def excess(failure: Failure) -> Failure | None:
    """The limit that a failure is past, or None. A link that several leaves share is followed once for each depth."""
    level, groups, room = [failure], set(), MAX_LEAVES
    for _ in range(MAX_CAUSES + 1):
        below = {}
        for link in level:
            if link.cause is not None:
                below[id(link.cause)] = link.cause
            if (origin := origin_of(link)) and origin.leaves:
                if origin not in groups and (room := room - len(origin.leaves)) < 0:
                    return TOO_WIDE
                groups.add(origin)
                below.update((id(leaf), leaf) for leaf in origin.leaves)
        if not below:
            return None
        level = list(below.values())
    return TOO_DEEP
