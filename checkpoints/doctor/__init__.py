"""Finds what is wrong with a thread, and suggests repairs.

A check is a function that takes a `Case` and yields `Finding`s. Each module lists its own in `CHECKS`, and
`diagnosis.py` runs them. `fixes.py` turns a finding into a repair that is filled in.
"""
