"""Reads each kind of source, and gives its history as the `Rows` that `checkpoints.history` understands.

Start at `stores.py`, whose `Store` is one configured source. `kinds.py` picks its adapter. Each other package holds
the adapters for one kind of source, and `base` has what they share.
"""
