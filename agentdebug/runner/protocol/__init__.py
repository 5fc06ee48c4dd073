"""Describes all that crosses the socket between a worker and its runner. Both sides import these types.

Each side sends one line of JSON, and then waits for the other's line:

1. The worker sends a job (`jobs.py`). The launcher has added its `Setup` to that job (`received.py`).
2. The runner sends any number of messages, and the worker replies to each (`messages.py`).
3. The runner sends its result (`results.py`).

The runner loads this package on the agent's interpreter, so it uses only the standard library of Python 3.10. That
version has no `NotRequired`, which is therefore imported for the type checker alone.
"""
