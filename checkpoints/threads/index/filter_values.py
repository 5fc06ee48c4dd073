"""Keeps the values that the thread list's filters offer: the tools, nodes, arguments and metadata that exist."""

from collections import Counter
from collections.abc import Iterable, Mapping

from checkpoints.threads.index import words
from checkpoints.threads.index.words import Facet
from checkpoints.threads.models import FilterValue, SourceIndex

_OF_A_KIND = 300
_OF_A_NAME = 20  # metadata such as a user's id has a value for each thread
_LONGEST = 200


def among(facets: Iterable[Facet], metadata: Iterable[Mapping[str, str]]) -> dict[str, tuple[str, str]]:
    """Returns the kind and the text of each value that a filter could offer, by its label."""
    found = {
        words.facet_label(facet): (facet[0], facet[1] + "=" * (facet[0] == "argument"))
        for facet in set(facets)
        if len(facet) == 2 and facet[0] in ("tool", "node", "argument")
    }
    pairs = {pair for entries in metadata for pair in entries.items()}
    return found | {words.label(name, value): ("metadata", f"{name}={value}") for name, value in pairs}


def add(index: SourceIndex, found: Mapping[str, tuple[str, str]]) -> None:
    """Adds the values that are new, as far as there is room."""
    known = {
        label: rest for label, *rest in FilterValue.objects.filter(index=index).values_list("label", "kind", "value")
    }
    taken = Counter(slot for kind, value in known.values() for slot in _slots(kind, value))
    new = []
    for label, (kind, value) in found.items():
        slots = _slots(kind, value)
        if (
            label not in known
            and len(value) <= _LONGEST
            and taken[slots[0]] < _OF_A_KIND
            and taken[slots[1]] < _OF_A_NAME
        ):
            taken.update(slots)
            new.append(FilterValue(index=index, label=label, kind=kind, value=value))
    FilterValue.objects.bulk_create(new, ignore_conflicts=True)


def _slots(kind: str, value: str) -> tuple[str, str]:
    return kind, f"{kind} {value.partition('=')[0]}"


def drop_unused(index: SourceIndex) -> None:
    """Drops the values that no thread has any more. Call it when threads have left, as a value may be personal."""
    values = FilterValue.objects.filter(index=index)
    unused = [label for label in values.values_list("label", flat=True) if not words.is_held(label, index.pk)]
    values.filter(label__in=unused).delete()


def offered(index: SourceIndex) -> dict[str, list[str]]:
    """Returns the values by their kind."""
    found: dict[str, list[str]] = {}
    for kind, value in sorted(FilterValue.objects.filter(index=index.pk).values_list("kind", "value")):
        found.setdefault(kind, []).append(value)
    return found
