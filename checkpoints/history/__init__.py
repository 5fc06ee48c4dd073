"""Turns the rows that a source stores into steps, states and diffs, without importing LangGraph or the agent.

Start at `reader.py`. It gets rows through the `Rows` protocol of `storage/rows.py`, and `storage/decoder.py` turns
their bytes into the plain values of `values.py`. `queries` has the questions that are asked of a whole thread.
"""
