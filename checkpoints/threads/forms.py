"""The forms of the inbox, the thread list, the debugger and the editor."""

from django import forms

from agentdebug.core.parsing import parse_json, parse_labels
from agentdebug.web.forms import (
    Action,
    ExactText,
    Filter,
    Option,
    PageForm,
    TextList,
    TimeFilter,
    WholeNumber,
    field_errors,
)
from checkpoints.history.steps import STATUSES
from checkpoints.history.values import Value
from checkpoints.threads.debugger.view import FILTERS, TABS
from checkpoints.threads.inbox import TRENDS
from checkpoints.threads.index.selection import MARKS
from checkpoints.threads.index.thread_list import SORTS
from checkpoints.threads.models import MarkVerdict
from checkpoints.threads.names import ALLOW_NEW
from checkpoints.threads.usage.totals import GROUPINGS

PERIODS = ("7", "30", "90", "365")  # days


class InboxQuery(PageForm):
    muted = forms.BooleanField(required=False)
    trend = Option("trend", TRENDS)


class MuteForm(PageForm):
    action = Action("mute", "unmute")


class ThreadListQuery(PageForm):
    """Reads the filters of the thread list. `open` is set by the search box in the header of every page."""

    status = Option("status", STATUSES, widget=forms.HiddenInput)
    group = WholeNumber(
        widget=forms.HiddenInput,
        error_messages=dict.fromkeys(("invalid", "min_value", "max_value"), "The group must be a whole number."),
    )
    q = ExactText(
        label="Text",
        required=False,
        strip=True,
        widget=forms.SearchInput({"placeholder": 'Words, a "quoted phrase", or an id'}),
    )
    graph = Filter("Graph", list="graphs")
    node = Filter("At node", list="node-values")
    ran = Filter("Ran node", list="node-values")
    tool = Filter("Tool", list="tool-values")
    argument = TextList()
    check = Filter("Finding")
    mark = Option("mark", MARKS)
    metadata = TextList()
    show = TextList()  # names of metadata to show as columns
    since = TimeFilter("Since", placeholder="6h, or a date")
    until = TimeFilter("Until", placeholder="1h, or a date")
    sort = Option("sort", SORTS, label="Sort")
    after = ExactText(required=False)
    open = forms.BooleanField(required=False)

    def clean_metadata(self) -> list[str]:
        return self._pairs("metadata")

    def clean_argument(self) -> list[str]:
        return self._pairs("argument")

    def _pairs(self, name: str) -> list[str]:
        entries = [entry for entry in self.cleaned_data[name] if entry.strip()]
        with field_errors():
            parse_labels(entries, f"the {name} filter")
        return entries


class UsageQuery(PageForm):
    by = Option("grouping", GROUPINGS[:-1])
    days = Option("number of days", PERIODS)


class MarkForm(PageForm):
    action = Action(*MarkVerdict.values)
    comment = ExactText(required=False)

    def clean_comment(self) -> str:
        """Counts a line break once, as the browser's own limit does."""
        return str(self.cleaned_data["comment"]).replace("\r\n", "\n")


class StepQuery(PageForm):
    """Names a thread, and one of its checkpoints. Without `at`, the head is meant."""

    id = ExactText(required=False)
    at = ExactText(required=False)


class DebuggerQuery(StepQuery):
    """Reads the debugger's address. `View` explains the fields, apart from the last two."""

    ns = ExactText(required=False)
    due = ExactText(required=False)
    tab = Option("tab", TABS)
    path = ExactText(required=False)
    against = ExactText(required=False)
    other = ExactText(required=False)
    other_source = ExactText(required=False)
    start = ExactText(required=False)
    filter = Option("filter", FILTERS)
    q = ExactText(required=False)
    follow = ExactText(required=False)
    offset = WholeNumber()
    whole = ExactText(required=False)
    same = ExactText(required=False)
    good = ExactText(required=False)
    effects = ExactText(required=False)
    part = ExactText(required=False)  # the fragment that htmx asks for
    seen = ExactText(required=False)  # the thread's fingerprint when the page was loaded

    def clean(self) -> None:
        if "id" not in self.data:  # an empty id is allowed, because a thread can have one
            raise forms.ValidationError("The address names no thread. Add its id, as in ?id=support-1041.")


class WhyQuery(PageForm):
    """The choices of the Why tab. One that is left empty is taken from the source's config."""

    same = Filter("Same metadata", placeholder="task_id")
    good = Filter("Good if", placeholder="reward=1")
    effects = Filter("Tools with effects", 18, placeholder="book_*, cancel_*")


class SideBySideQuery(PageForm):
    id = ExactText(required=False)
    other = ExactText(
        error_messages={"required": "Name the thread to show beside this one, as in &other=support-1006."}
    )
    other_source = ExactText(required=False)
    offset = WholeNumber()


class RevealForm(PageForm):
    action = Action("reveal")
    reason = ExactText(label="Why you need it", help_text="Optional. The audit log shows it.", required=False)
    number = WholeNumber(required=True, error_messages={"required": "Press Reveal beside the value that you need."})


class NewNames(forms.BooleanField):
    """The box that lets a form name a key, a node or a tool that is not known."""

    def __init__(self) -> None:
        super().__init__(required=False, label=ALLOW_NEW)


class EditorQuery(PageForm):
    path = ExactText(required=False)  # fills the editor's first row
    value_of = ExactText(required=False)  # a path whose present value the editor's script asks for


class EditorRowsForm(PageForm):
    """Reads the editor's rows, each with a path and a value in JSON. `value` is cleaned into the values by path."""

    path = TextList()
    value = TextList()

    def rows(self) -> list[tuple[str, str]]:
        """Returns the rows as they were typed."""
        return list(zip(self["path"].data or (), self["value"].data or (), strict=False))

    def clean_value(self) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for typed_path, text in self.rows():
            if path := typed_path.strip():
                with field_errors():
                    values[path] = parse_json(text, f"The value for {path}")
            elif text.strip():
                raise forms.ValidationError(f"Give the path for the value {text.strip()[:40]!r}.")
        return values
