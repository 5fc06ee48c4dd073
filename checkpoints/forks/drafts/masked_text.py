"""Puts the secrets back into a text that was edited around its masked parts."""

from agentdebug.masking import MASKED_TEXT, mask
from checkpoints.history.diffs import Change, apply
from checkpoints.history.paths import lookup
from checkpoints.history.values import Path, Value, leaves


def restored(real: Value, typed: Value, path: Path) -> Value:
    """Returns the typed value with the secrets of each changed text that kept all its placeholders.

    A text is left as it was typed if its secrets are in doubt, or if one would no longer be masked where it now stands.
    """
    shown = mask(real, path)
    for inner, text in leaves(typed):
        old, seen = lookup(real, inner), lookup(shown, inner)
        if {type(text), type(old), type(seen)} != {str} or text == seen or MASKED_TEXT not in text:
            continue
        secrets, (first, *pieces) = _secrets(old, seen), text.split(MASKED_TEXT)
        if len(secrets) == len(pieces):
            whole = first + "".join(secret + piece for secret, piece in zip(secrets, pieces, strict=True))
            if mask(whole, (*path, *inner)) == text:
                typed = apply(typed, [Change("changed", inner, new=whole)])
    return typed


def _secrets(real: str, shown: str) -> list[str]:
    """Returns what stands under each placeholder, if reading from either end gives the same."""
    pieces = shown.split(MASKED_TEXT)
    backwards = _between(real[::-1], [piece[::-1] for piece in reversed(pieces)])
    forwards = _between(real, pieces)
    return forwards if forwards == [secret[::-1] for secret in reversed(backwards)] else []


def _between(text: str, pieces: list[str]) -> list[str]:
    if len(pieces) < 2 or not (text.startswith(pieces[0]) and text.endswith(pieces[-1])):
        return []
    rest, found = text[len(pieces[0]) : len(text) - len(pieces[-1])], []
    for piece in pieces[1:-1]:
        if (end := rest.find(piece, 1)) < 0:
            return []
        found.append(rest[:end])
        rest = rest[end + len(piece) :]
    return [*found, rest]
