"""One database can be a source under several names, each with its own forks, quarantines and ledger."""

from collections.abc import Collection
from contextlib import suppress

from agentdebug import config
from agentdebug.core.errors import Problem
from checkpoints.sources.stores import Store


def of(store: Store) -> list[Store]:
    """The store itself comes first. A command that is given a path or URL knows the configured sources too."""
    found = [store]
    for source in (*config.sources().values(), *config.config().sources.values()):
        with suppress(Problem):  # its address needs a variable that this process was not given
            if all(source != known.config for known in found) and Store(source).identity == store.identity:
                found.append(Store(source))
    return found


def names(store: Store) -> set[str]:
    """A database that is given by its path or URL is called `default`, which the config may give to another."""
    found = {alias.name for alias in of(store)}
    with suppress(Problem):
        if (namesake := config.config().sources.get(store.name)) and Store(namesake).identity != store.identity:
            found.discard(store.name)
    return found


def is_anothers(store: Store, name: str, thread_id: str, checkpoint_ids: Collection[str] = ()) -> bool:
    """Whether the name stands for another database, which has this thread and one of these checkpoints.

    What was stored under any other name counts as the store's own, as it may have had that name then.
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
