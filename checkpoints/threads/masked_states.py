"""Masks one state after another. Most of a state is the same as at the step before, and is masked only once."""

import msgspec
from xxhash import xxh3_128_digest

from agentdebug.masking import mask, mask_text, named_part, under_secret
from checkpoints.history.values import Path, Value, form_of


def is_masked_by_item(value: Value, path: Path) -> bool:
    """Tells whether a value is a list whose items can be masked apart. Two may be a secret's name and its value."""
    return type(value) is list and len(value) > 2 and not under_secret(path)


class MaskedStates:
    """Gives what `mask` gives, as long as the known secrets stay the same. It remembers only the last state."""

    def __init__(self) -> None:
        self._before: dict[tuple[Path, bytes], Value] = {}
        self._now: dict[tuple[Path, bytes], Value] = {}

    def masked(self, state: Value, path: Path) -> Value:
        self._before, self._now = self._now, {}
        if type(state) is not dict or form_of(state) or named_part(state) or under_secret(path):
            return self._once(state, path)
        shown: dict[str, Value] = {}
        for key, value in state.items():
            if is_masked_by_item(value, inside := (*path, key)):
                shown[mask_text(key, is_name=True)] = [self._once(item, inside) for item in value]
            else:
                shown |= self._once({key: value}, path)
        return shown

    def _once(self, value: Value, path: Path) -> Value:
        key = path, xxh3_128_digest(msgspec.json.encode(value))
        if key not in self._now:
            self._now[key] = self._before[key] if key in self._before else mask(value, path)
        return self._now[key]
