"""Walks the parent links of a thread's checkpoints, which form a tree. A cycle in a damaged source does no harm."""

from collections.abc import Mapping
from typing import TypeAlias

Links: TypeAlias = Mapping[str, str | None]


def newest_first(links: Links) -> list[str]:
    """Returns the ids in descending order, except that a child always comes before its parent."""
    ranks: dict[str, tuple[str, int]] = {}
    for start in sorted(links):
        chain = []
        current: str | None = start
        while current in links and current not in ranks:
            assert current is not None
            ranks[current] = (current, 0)
            chain.append(current)
            current = links[current]
        for checkpoint_id in reversed(chain):
            above = ranks.get(links[checkpoint_id] or "")
            if above and above[0] >= checkpoint_id:
                ranks[checkpoint_id] = (above[0], above[1] + 1)
    return sorted(links, key=lambda checkpoint_id: (ranks[checkpoint_id], checkpoint_id), reverse=True)


def ancestry(links: Links, checkpoint_id: str) -> list[str]:
    """Returns the checkpoint's id, and then those of its ancestors as far as they exist."""
    chain: dict[str, None] = {}
    current: str | None = checkpoint_id
    while current is not None and current in links and current not in chain:
        chain[current] = None
        current = links[current]
    return list(chain)


def descent(links: Links, checkpoint_id: str) -> list[str]:
    """Returns the ids on the way from the checkpoint down to its newest descendant."""
    family = {checkpoint_id}
    tip = checkpoint_id
    for candidate in reversed(newest_first(links)):
        if links[candidate] in family:
            family.add(candidate)
            tip = candidate
    chain = ancestry(links, tip)
    return chain[: chain.index(checkpoint_id) + 1][::-1] if checkpoint_id in chain else []
