"""Whether a policy ends, and how `check` knows.

`adversary` says what an adversary may do, and plays its moves through the real step. `endless` finds the kinds that it
can repeat for ever. If there are none, `caps` bounds the retries from above, and `longest` looks for a run that
meets the bound. `waits` bounds the waiting, and `layers` multiplies the bound for copies and nested policies.
`lint` finds settings that do nothing, and `patterns` does that for patterns. `check` joins them.
"""
