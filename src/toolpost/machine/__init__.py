"""Everything that decides. There is no I/O and no clock here: facts go in, and events come out.

`calls/` holds the rules for one call, and `history/` those for a conversation. `events` is the
journal's format, `state` folds one run from its events, and `decide` gives its next step.
"""
