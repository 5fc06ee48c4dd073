"""Finds the cause of a thread's outcome by running forks: a commit, a few values, or a step.

`plans.py` lists what can be tried, and `searches.py` says what to try next. `execution.py` starts those forks, and has
`verdicts.py` judge each one.
"""
