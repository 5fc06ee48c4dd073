"""The filters of a list of threads. The index applies them in SQL, and the `threads` command to each profile."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_labels
from checkpoints.doctor.findings import TITLES
from checkpoints.threads.index import words

MARKS = ("good", "wrong")


@dataclass(frozen=True)
class Selection:
    """The filters and the order of a list of threads."""

    status: str = ""
    graph: str = ""
    node: str = ""  # at which the thread stands
    metadata: list[str] = field(default_factory=list)  # each `name=value`
    since: str = ""
    until: str = ""
    q: str = ""
    group: int = 0
    sort: str = ""
    ran: str = ""  # a node that has run or is due
    tool: str = ""
    argument: list[str] = field(default_factory=list)  # each `name=value`, in a call of `tool` if that is set
    check: str = ""
    mark: str = ""

    def labels(self) -> list[str]:
        """Returns the words that a thread must have for the filters on its metadata and its facets."""
        if self.check and self.check not in TITLES:
            raise BadInput(f"There is no check named {self.check[:60]!r}. The checks are: {', '.join(sorted(TITLES))}.")
        if self.mark and self.mark not in MARKS:
            raise BadInput(f"The mark must be one of: {', '.join(MARKS)}.")
        named = (("node", self.ran), ("tool", self.tool), ("check", self.check), ("mark", self.mark))
        of_tool = [self.tool] if self.tool else []
        arguments = [
            ("argument", name, value, *of_tool) if value else ("argument", name)
            for name, value in _pairs(self.argument, "the argument filter")
        ]
        facets = [*(facet for facet in named if facet[1]), *arguments]
        metadata = [words.label(name, value) for name, value in _pairs(self.metadata, "the metadata filter")]
        return [*metadata, *map(words.facet_label, facets)]

    def node_label(self) -> str:
        """Returns the word of the threads that stand at `node`."""
        return words.facet_label(("at", self.node))

    def is_met_by(self, thread_id: str, found: Collection[str], texts: Sequence[str]) -> bool:
        """Tells whether a thread with these words and texts has the labels, words and phrases that are asked for."""
        if not all(label in found for label in self.labels()) or (self.node and self.node_label() not in found):
            return False
        if self.q in ("", thread_id):
            return True
        terms = words.terms_of(self.q)
        if not terms or not all(term.is_among(found) for term in terms):
            return False
        return all(phrase in words.in_order(texts) for phrase in words.phrases_of(self.q))


def _pairs(entries: Sequence[str], what: str) -> Iterator[tuple[str, str]]:
    for entry in entries:
        yield from parse_labels([entry], what).items()
