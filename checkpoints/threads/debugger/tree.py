"""Shows a state as a tree whose branches load when they are opened."""

from typing import Any

from agentdebug.core.errors import NotFound
from agentdebug.masking import MASKED, mask, mask_text, under_secret
from agentdebug.web.filters import size, visible
from checkpoints.history.paths import MISSING, lookup
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.storage.rows import NOT_LOADED, Ref
from checkpoints.history.values import Key, Path, Value, children, form_of
from checkpoints.threads.debugger import who_else
from checkpoints.threads.debugger.pointers import pointers
from checkpoints.threads.debugger.view import View
from checkpoints.threads.documents import label_of

CHILDREN_SHOWN = 100
CHARACTERS_SHOWN = 20_000
_EAGER_BYTES = 2**20
_WIDTH = 160


def roots(reader: Reader, ref: Ref, view: View) -> dict[str, Any]:
    state = reader.states.at(ref, max_bytes=_EAGER_BYTES)
    nodes = [_node(key, value, (key,), view) for key, value in state.channels.items()]
    for node, key in zip(nodes, state.channels, strict=True):
        node["caveat"] = state.caveats.get(key)
        node["size"] = size(state.sizes[key]) if state.sizes.get(key, 0) > 1000 else ""
    return {"nodes": nodes, "unreadable": state.unreadable}


def branch(reader: Reader, ref: Ref, path: Path, view: View, offset: int) -> dict[str, Any]:
    value = value_at(reader, ref, path)
    parts = None if under_secret(path) else children(value)
    own = pointers(value, path, view, budget=1)
    if parts is not None:
        nodes = [_node(key, part, (*path, key), view) for key, part in parts[offset : offset + CHILDREN_SHOWN]]
        for node in nodes if own else ():  # its URI is no second pointer
            node["pointers"] = [pointer for pointer in node["pointers"] if pointer["uri"] != own[0]["uri"]]
        rest, following, unit = len(parts) - offset - CHILDREN_SHOWN, offset + CHILDREN_SHOWN, "more"
        found: dict[str, Any] = {"nodes": nodes}
    else:
        text = text_of(value, path)
        rest, following, unit = len(text) - offset - CHARACTERS_SHOWN, offset + CHARACTERS_SHOWN, "more characters"
        found = {"text": visible(text[offset:following])}
    more = {"label": f"{rest:,} {unit}", "url": view.url(part="branch", path=label_of(path), offset=following)}
    return {**found, "pointers": own, "more": more if rest > 0 else None}


def value_at(reader: Reader, ref: Ref, path: Path) -> Value:
    value = lookup(reader.states.at(ref, [str(path[0])]).channels, path)
    if value is MISSING:
        raise NotFound(f"The state has no {label_of(path)} at this step.")
    return value


def text_of(value: Value, path: Path) -> str:
    """Returns a leaf as text. It is masked before it is paged, so that no secret escapes by straddling two pages."""
    shown = mask(value, path)
    if form_of(shown) == "$opaque":
        return str(shown["reason"])
    if form_of(shown) == "$bytes":
        return f"{size(len(shown['$bytes']) * 3 // 4)} of binary data"
    return shown if type(shown) is str else line(shown)


def _node(key: Key, value: Value, path: Path, view: View) -> dict[str, Any]:
    label = label_of(path)
    shown = mask(clipped(value, _WIDTH, 6, 3), path)
    preview = line(shown)
    if form_of(shown) == "$opaque":
        preview = "Large. Open it to load it." if shown["$opaque"] == NOT_LOADED else f"{preview} {shown['reason']}"
    parts = children(value)
    opens = shown != MASKED and (bool(parts) or len(preview) > _WIDTH or (type(value) is str and "\n" in value))
    opens = opens or (form_of(shown) == "$opaque" and shown["$opaque"] == NOT_LOADED)
    return {
        "key": visible(mask_text(key)) if isinstance(key, str) else key,
        "path": label,
        "preview": visible(shortened(preview, _WIDTH)),
        "count": f"{len(value):,} items" if type(value) is list and len(value) > 1 and shown != MASKED else "",
        "pointers": pointers(value, path, view, budget=1),
        "branch": view.url(part="branch", path=label, offset="") if opens else None,
        "history": view.url(tab="history", path=label, offset=""),
        "origin": view.url(tab="origin", path=label, offset=""),
        "edit": view.edit(label),
        "who_else": who_else.of_value(view.source, shown),
    }
