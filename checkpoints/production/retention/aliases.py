"""Finds the other names of a source. One database can be several sources, each with its own forks and ledger."""

from collections.abc import Collection
from contextlib import suppress

from agentdebug import config
from agentdebug.core.errors import Problem
from checkpoints.sources.stores import Store


def of(store: Store) -> list[Store]:
    """Returns the source, and then each other source on the same database, even for a command that was given a URL."""
    found = [store]
    for source in (*config.sources().values(), *config.config().sources.values()):
        with suppress(Problem):  # its address needs a variable that this process was not given
            if all(source != known.config for known in found) and Store(source).identity == store.identity:
                found.append(Store(source))
    return found


def names(store: Store) -> set[str]:
    """Returns the names of the database. One given by URL is called `default`, unless that is another's name."""
    found = {alias.name for alias in of(store)}
    with suppress(Problem):
        if (namesake := config.config().sources.get(store.name)) and Store(namesake).identity != store.identity:
            found.discard(store.name)
    return found


def is_anothers(store: Store, name: str, thread_id: str, checkpoint_ids: Collection[str] = ()) -> bool:
    """Tells whether the name stands for another database, which has this thread and one of these checkpoints.

    What was stored under any other name counts as this source's own, as the source may have had that name then.
    """
    for source in (*config.sources().values(), *config.config().sources.values()):
        try:
            if source.name == name and (other := Store(source)).identity != store.identity:
                with other.read() as reader:
                    levels = ("", *reader.rows.subgraphs(thread_id))
                    known = {checkpoint_id for ns in levels for checkpoint_id in reader.rows.links(thread_id, ns)}
                if known and (not checkpoint_ids or known.intersection(checkpoint_ids)):
                    return True
        except Problem:  # it cannot be asked
            return True
    return False
