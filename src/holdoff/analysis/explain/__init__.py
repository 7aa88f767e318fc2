"""A policy in words.

`settings` and `sentences` describe its parts, and `waits` plays a run of failures. `verdict` answers for one error,
and `standing` for one record. `explain` joins them, and `report` is the text.
"""
