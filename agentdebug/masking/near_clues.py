"""Tries a slow pattern only at the places where it can match."""

import re
from collections.abc import Callable, Iterator, Sequence

_BEFORE, _AFTER = 24, 64  # the most that a name has before its clue, and that lies between the clue and the sign


class NearClues:
    """Stands in for a pattern that begins with a name and a `:` or `=`, and finds exactly what the pattern finds.

    Each name must hold one of the clues. Trying every name at every character, in any case, is twenty times slower.
    """

    def __init__(self, pattern: str, clues: Sequence[str]) -> None:
        self.pattern = re.compile(pattern)
        self._clue = re.compile(rf"(?:{'|'.join(clues)})[^:=]{{0,{_AFTER}}}[:=]")

    def finditer(self, text: str) -> Iterator[re.Match[str]]:
        # A pattern that ignores case takes these three for ASCII letters. Without the first, `lower` keeps the length.
        lowered = text.replace("\u0130", "i").replace("\u0131", "i").replace("\u017f", "s").lower()
        position = 0
        while clue := self._clue.search(lowered, position):
            starts = range(max(position, clue.start() - _BEFORE), clue.end())
            found = next(filter(None, (self.pattern.match(text, start) for start in starts)), None)
            position = (found or clue).end()
            if found:
                yield found

    def sub(self, replacement: Callable[[re.Match[str]], str], text: str) -> str:
        pieces, position = [], 0
        for found in self.finditer(text):
            pieces += [text[position : found.start()], replacement(found)]
            position = found.end()
        return "".join([*pieces, text[position:]])
