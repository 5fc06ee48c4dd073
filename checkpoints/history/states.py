"""Reads the state at a checkpoint, and what changed between two checkpoints."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence

from msgspec import Struct

from agentdebug.core import priority
from checkpoints.history import deltas
from checkpoints.history.deltas import Caveat, Trail, delta_channels
from checkpoints.history.diffs import Change, diff, diff_items
from checkpoints.history.due_tasks import TRIGGER_PREFIXES
from checkpoints.history.paths import MISSING
from checkpoints.history.storage.decoder import MAX_VALUE_BYTES, Decoder
from checkpoints.history.storage.rows import NOT_LOADED, Blob, Body, Header, Ref, Rows
from checkpoints.history.values import Value, mapping

VARIABLES = "variables"  # the key that is derived for a Temporal workflow
_WHOLE_STATE = ("__root__", "__end__")  # a state that is no dict; the functional API's result
_WALK = 100


class State(Struct):
    """The decoded channels of one checkpoint. `caveats` names those that had to be rebuilt from their updates."""

    channels: dict[str, Value]
    sizes: dict[str, int] = {}
    caveats: dict[str, Caveat] = {}
    created_at: str | None = None
    unreadable: Value = None

    @property
    def values(self) -> Value:
        """Returns the state as LangGraph's `get_state().values` has it."""
        if self.unreadable:
            return self.unreadable
        for channel in _WHOLE_STATE:
            if channel in self.channels:
                return self.channels[channel]
        return mapping(list(self.channels.items()))

    @property
    def known(self) -> dict[str, Value]:
        """Returns the channels, without those of which only the updates are known."""
        return {key: value for key, value in self.channels.items() if self.caveats.get(key) != "updates"}


class Difference(Struct):
    """What changed between two states, and which channels did not change or could not be compared."""

    changes: list[Change] = []
    unchanged: list[str] = []
    lengths: dict[str, int] = {}  # of the changed lists, afterwards
    caveats: dict[str, Caveat] = {}
    withheld: dict[str, int] = {}  # channels that differ but were too big to compare, with their size


def is_state(channel: str) -> bool:
    """Returns whether a channel is a part of the agent's state, and not of LangGraph's scheduling."""
    if channel.startswith("__"):
        return channel in (*_WHOLE_STATE, "__previous__")
    return not channel.startswith(TRIGGER_PREFIXES)


class States:
    """Reads and compares states. It is `Reader.states`."""

    def __init__(self, rows: Rows, decoder: Decoder) -> None:
        self._rows = rows
        self._decoder = decoder
        self.reducers: Callable[[Ref, str], Blob | None] | None = None  # a DeltaChannel's value, from the agent's code
        self.derived: Callable[[Ref], dict[str, Blob]] | None = None  # keys that no row holds, from the agent's code
        self._trails: dict[str, dict[Ref, Trail]] = {}
        self._headers: dict[Ref, Header] = {}
        self._delta_channels: dict[Ref, set[str]] = {}

    def at(self, ref: Ref, only: Collection[str] | None = None, max_bytes: int = MAX_VALUE_BYTES) -> State:
        """Returns the state at a checkpoint, or `only` some channels of it."""
        return self.of(list(self._rows.bodies([ref])), only, max_bytes)[0]

    def of(
        self, bodies: Sequence[Body], only: Collection[str] | None = None, max_bytes: int = MAX_VALUE_BYTES
    ) -> list[State]:
        """Returns the state of each body, and loads the channels that the bodies lack."""
        self._derive(bodies if only is None or VARIABLES in only else ())
        wanted = [[c for c in self._channels(body) if only is None or c in only] for body in bodies]
        self._rows.fill([(body, c) for body, names in zip(bodies, wanted, strict=True) for c in names], max_bytes)
        priority.has_read(_loaded_bytes(bodies))
        return [self._state(body, names, max_bytes) for body, names in zip(bodies, wanted, strict=True)]

    def between(self, old: Ref | None, new: Ref, max_bytes: int = MAX_VALUE_BYTES) -> Difference:
        """Returns what changed from one checkpoint to another.

        With None for `old`, everything is new. Equal bytes are never decoded, and equal versions of a split checkpoint
        are never fetched.
        """
        bodies = {body.ref: body for body in self._rows.bodies([new] if old is None else [old, new])}
        self._derive(bodies.values())
        left, right = bodies.get(old or Ref("", "", "")) or Body(new), bodies[new]
        if left.unreadable or right.unreadable:
            before, after = (state.values for state in self.of([left, right], None, max_bytes))
            return Difference([Change("changed", (), before, after)])
        priority.has_read(_loaded_bytes([left, right]))
        result = Difference()
        suspects = []
        for channel in dict.fromkeys([*self._channels(right), *self._channels(left)]):
            if _surely_equal(left, right, channel):
                result.unchanged.append(channel)
            else:
                suspects.append(channel)
        self._rows.fill([(body, channel) for channel in suspects for body in (left, right)], max_bytes)
        for channel in suspects:
            self._compare(left, right, channel, result, max_bytes)
        return result

    def _derive(self, bodies: Iterable[Body]) -> None:
        for body in bodies:
            body.cells |= self.derived(body.ref) if self.derived else {}

    def _compare(self, left: Body, right: Body, channel: str, result: Difference, max_bytes: int) -> None:
        old, new = left.cells.get(channel), right.cells.get(channel)
        size = max(blob.size if blob else 0 for blob in (old, new))
        if size > max_bytes:
            result.withheld[channel] = size
            return
        old_items = self._decoder.items(old) if old else None
        new_items = self._decoder.items(new) if new else None
        if old_items is not None and new_items is not None:
            changes = self._list_changes(channel, old_items, new_items)
            result.lengths[channel] = len(new_items)
        else:
            before, after = (self._state(body, [channel], max_bytes) for body in (left, right))
            if not before.channels and not after.channels:
                return
            if caveats := [*before.caveats.values(), *after.caveats.values()]:
                result.caveats[channel] = deltas.gravest(caveats)
            if type(value := after.channels.get(channel)) is list:
                result.lengths[channel] = len(value)
            changes = _channel_changes(channel, before.channels.get(channel, MISSING), after.channels)
        result.changes += changes
        if not changes:
            result.unchanged.append(channel)

    def _list_changes(self, channel: str, old: list[Blob], new: list[Blob]) -> list[Change]:
        start, shortest = 0, min(len(old), len(new))
        while start < shortest and old[start] == new[start]:
            start += 1
        tail = 0
        while start + tail < shortest and old[-1 - tail] == new[-1 - tail]:
            tail += 1
        before, after = ([self._decoder.value(b) for b in side[start : len(side) - tail]] for side in (old, new))
        return list(diff_items(before, after, (channel,), start))

    def _channels(self, body: Body) -> list[str]:
        names = dict.fromkeys([*body.cells, *body.versions])
        return [name for name in names if is_state(name) and not (body.format < 3 and name in body.seen)]

    def _state(self, body: Body, channels: Sequence[str], max_bytes: int) -> State:
        state = State({}, created_at=body.created_at, unreadable=body.unreadable)
        for channel in channels:
            if blob := body.cells.get(channel):
                if blob.size > max_bytes:
                    blob = Blob(NOT_LOADED, withheld=blob.size)
                state.channels[channel] = deltas.unwrap(self._decoder.value(blob))
                state.sizes[channel] = blob.size
            elif channel in body.versions and channel in self._deltas_near(body.ref):
                state.channels[channel], state.caveats[channel] = self._rebuilt(body.ref, channel)
        return state

    def _deltas_near(self, ref: Ref) -> set[str]:
        """Returns the DeltaChannels that this checkpoint or the few before it name.

        Those before count too, as an edit's own metadata may not name them.
        """
        if ref not in self._delta_channels:
            self._delta_channels[ref] = {
                channel for header in self._rows.window(*ref, 10) for channel in delta_channels(header)
            }
        return self._delta_channels[ref]

    def needed_for(self, refs: Sequence[Ref]) -> list[Ref]:
        """Returns these checkpoints, and the ancestors that their DeltaChannels are rebuilt from."""
        needed = dict.fromkeys(refs)
        for channel in {channel for ref in refs for channel in self._deltas_near(ref)}:
            walked: dict[Ref, None] = {}
            for ref in refs:
                walked |= dict.fromkeys(self._seed(ref, channel, walked)[1])
            needed |= walked
        return list(needed)

    def _rebuilt(self, ref: Ref, channel: str) -> tuple[Value, Caveat]:
        trail = self._trail(ref, channel)
        if self.reducers and (trail.updates or trail.start is MISSING) and (blob := self.reducers(ref, channel)):
            return self._decoder.value(blob), "reconstructed" if trail.complete else "incomplete"
        header = self._header(ref)
        return deltas.without_code(
            channel, trail, of_deepagents=header is not None and deltas.is_of_deepagents(header, channel)
        )

    def _trail(self, ref: Ref, channel: str) -> Trail:
        known = self._trails.setdefault(channel, {})
        trail, chain = self._seed(ref, channel, known)
        trail = known.get(chain[-1], trail)
        writes = self._rows.writes(chain[1:], MAX_VALUE_BYTES)
        for parent, child in zip(chain[:0:-1], chain[-2::-1], strict=True):
            rows = sorted(writes.get(parent, ()), key=lambda w: (w.task_path, w.task_id, w.idx))
            trail = known[child] = trail.after(self._decoder.value(w.blob) for w in rows if w.channel == channel)
        return trail

    def _seed(self, ref: Ref, channel: str, known: Container[Ref]) -> tuple[Trail, list[Ref]]:
        """Walks up to a channel's nearest stored value, or to a `known` checkpoint.

        Returns the trail that starts there, and the checkpoints on the way, newest first.
        """
        chain: dict[Ref, None] = {}
        while ref not in chain:
            chain[ref] = None
            if ref in known or (header := self._header(ref)) is None:
                break
            # A checkpoint that counts updates since the last snapshot holds none itself.
            if channel not in delta_channels(header):
                (body,) = self._rows.bodies([ref])
                self._rows.fill([(body, channel)], MAX_VALUE_BYTES)
                if body.unreadable:
                    break
                if channel in body.cells:
                    return Trail(deltas.unwrap(self._decoder.value(body.cells[channel]))), list(chain)
                if channel not in body.versions:
                    return Trail(), list(chain)
            if header.parent_id is None:
                return Trail(complete=(header.step or 0) < 0), list(chain)
            ref = ref._replace(id=header.parent_id)
        return Trail(complete=False), list(chain)

    def _header(self, ref: Ref) -> Header | None:
        if ref not in self._headers:
            self._headers |= {header.ref: header for header in self._rows.window(*ref, _WALK)}
        return self._headers.get(ref)


def _loaded_bytes(bodies: Iterable[Body]) -> int:
    return sum(len(blob.data) for body in bodies for blob in body.cells.values())


def _surely_equal(left: Body, right: Body, channel: str) -> bool:
    old, new = left.cells.get(channel), right.cells.get(channel)
    if left.complete or right.complete:
        return old is not None and old == new
    # Split checkpoints of one namespace share the blob of a version.
    same_version = left.versions.get(channel) == right.versions.get(channel)
    return same_version and old == new and left.ref[:2] == right.ref[:2]


def _channel_changes(channel: str, old: Value, after: dict[str, Value]) -> list[Change]:
    if channel not in after:
        return [Change("removed", (channel,), old=old)]
    if old is MISSING:
        return [Change("added", (channel,), new=after[channel])]
    return list(diff(old, after[channel], (channel,)))
