"""Lets forks, replays and code checks take only the processor time that a team's pages and production leave."""

import os
from contextlib import suppress

_NICENESS = 10  # a tenth of a core that others want all of


def lower() -> None:
    """Lowers this process's priority. The process must lead a session of its own."""
    with suppress(OSError):
        os.nice(_NICENESS)
    # Outside containers, Linux often shares the processor among sessions, and niceness counts only within one.
    with suppress(OSError), open("/proc/self/autogroup", "w", encoding="ascii") as session:
        session.write(str(_NICENESS))
