"""The forms of the pages for forks and replays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django import forms
from django.http import QueryDict

from agentdebug.core.parsing import json_or_text, parse_context
from agentdebug.web.forms import Action, ExactText, PageForm, TextList, WholeNumber, field_errors
from checkpoints.forks.inputs import bases, fakes
from checkpoints.forks.lifecycle import Experiment
from checkpoints.forks.models import AT_ONCE, ONE_STEP
from checkpoints.forks.replays.lifecycle import BAD_COUNT, MAX_LISTED
from checkpoints.history.steps import STATUSES
from checkpoints.history.values import Value
from checkpoints.threads.forms import EditorRowsForm, NewNames

_LIVE_CHOICES = ("prompt", "model", "temperature", "max_calls")
_ANSWER = "answer-"
_ANSWER_LABELS = {"tool": "Its result", "node": "Its result", "model": "The model's reply"}
_ANSWER_HINTS = {
    "node": "What the node returns, as JSON",
    "model": 'Text or JSON, such as {"tool_calls": [{"name": …, "args": {…}}]}',
}


class ParsedText(ExactText):
    """Text that is cleaned by a parser. The parser's `BadInput` becomes the field's error."""

    def __init__(self, parse: Callable[[str], Any], **options: Any) -> None:
        super().__init__(required=False, **options)
        self.parse = parse

    def clean(self, value: Any) -> Any:
        with field_errors():
            return self.parse(super().clean(value))


class ForkListQuery(PageForm):
    source = ExactText(required=False)
    id = ExactText(required=False)
    offset = WholeNumber()


class NewForkQuery(PageForm):
    source = ExactText(required=False)
    id = ExactText(required=False)
    at = ExactText(required=False)
    follow = forms.BooleanField(required=False)
    base = ExactText(required=False)
    draft = ExactText(required=False)  # the revision of the draft that the fork takes its edits from


class PairQuery(PageForm):
    """Reads which two forks were picked. An empty name stands for their thread."""

    pick = TextList()

    def clean_pick(self) -> list[str]:
        if len(picked := list(dict.fromkeys(self.cleaned_data["pick"]))) != 2:
            raise forms.ValidationError("Pick exactly two to compare.")
        return picked


class ForkQuery(PageForm):
    id = ExactText(required=False)
    part = ExactText(required=False)
    seen = ExactText(required=False)  # how far the fork was when the page last asked
    number = WholeNumber()


class FakeSetForm(PageForm):
    """Reads the button that fills a saved set of fakes into the form for a new fork."""

    use_set = ExactText(required=False)


class NewForkForm(EditorRowsForm):
    action = Action("run", "pause")
    as_node = ExactText(required=False, strip=True)
    # The rows of fakes. `result` is cleaned into the fakes by tool.
    tool, when, kind, result = TextList(), TextList(), TextList(), TextList()
    save_as = ExactText(
        required=False,
        strip=True,
        widget=forms.TextInput(
            {
                "placeholder": "Save them as a set named…",
                "aria-label": "Save the fakes as a set with this name",
                "size": 26,
                "autocomplete": "off",
            }
        ),
    )
    replace = forms.BooleanField(required=False, label="Replace it")
    new_names = NewNames()
    live = forms.BooleanField(
        required=False, label="Ask the live model instead. It is sent this thread's data, and no tool runs."
    )
    prompt = ExactText(
        required=False,
        strip=True,
        label="System prompt",
        widget=forms.Textarea({"rows": 2, "placeholder": "The agent's own"}),
    )
    model = ExactText(required=False, strip=True, widget=forms.TextInput({"placeholder": "The agent's own"}))
    temperature = forms.FloatField(
        required=False,
        widget=forms.TextInput({"size": 8, "inputmode": "decimal"}),
        error_messages={"invalid": "The temperature must be a number."},
    )
    max_calls = forms.IntegerField(
        required=False,
        label="Calls at most",
        widget=forms.TextInput({"size": 8, "inputmode": "numeric"}),
        error_messages={"invalid": "The most calls must be a whole number."},
    )
    follow = forms.BooleanField(
        required=False, label="Also feed the thread's later turns and answers, while what was asked is unchanged"
    )
    memory = ExactText(required=False, widget=forms.Textarea({"class": "mono", "rows": 1, "placeholder": "users.u-17"}))
    base = ParsedText(
        bases.ref,
        help_text="The commit, tag or branch that the thread ran under."
        " By default it is found from the thread's time and metadata.",
        widget=forms.TextInput({"class": "mono", "autocomplete": "off"}),
    )
    context = ParsedText(
        parse_context,
        label="Runtime context",
        help_text="JSON. Checkpoints do not hold it; by default it is the configured one.",
        widget=forms.Textarea({"class": "mono", "rows": 1}),
    )

    def fake_rows(self) -> list[fakes.Row]:
        columns = (self[name].value() or () for name in fakes.Row._fields)
        return [fakes.Row(*row) for row in zip(*columns, strict=False)]

    def unsent(self) -> "NewForkForm":
        """Returns a form that shows all that was typed into this one, and checks none of it."""
        return NewForkForm(initial={field.name: field.value() for field in self})

    def clean_result(self) -> dict[str, Value]:
        with field_errors():
            return fakes.from_rows(self.fake_rows())

    def clean_memory(self) -> list[str]:
        return [name for line in self.cleaned_data["memory"].splitlines() if (name := line.strip())]

    def clean(self) -> dict[str, Any]:
        if not self.cleaned_data.get("live"):  # the page hides these fields, so nobody could correct them
            for name in _LIVE_CHOICES:
                self.errors.pop(name, None)
        return self.cleaned_data

    def experiment(self, at: str) -> Experiment:
        """Returns what the valid form asks for, from the checkpoint `at`."""
        typed = self.cleaned_data
        return Experiment(
            at=at,
            values=typed["value"],
            fakes=typed["result"],
            live={name: typed[name] for name in _LIVE_CHOICES} if typed["live"] else None,
            until=AT_ONCE if typed["action"] == "pause" else "",
            **{name: typed[name] for name in ("as_node", "follow", "context", "base", "memory")},
        )


class SteerForm(PageForm):
    """Answers a fork and lets it go on, or cancels or deletes it. Each of the fork's `asks` gets a field."""

    action = Action("continue", "step", "to_node", "cancel", "delete", "again")
    node = ExactText(required=False, strip=True, widget=forms.Select({"aria-label": "The node to run to"}))

    def __init__(self, asks: Sequence[Mapping[str, Any]], nodes: Sequence[str], data: QueryDict | None = None) -> None:
        super().__init__(data)
        self.fields["node"].widget.choices = [("", "a node"), *((node, node) for node in nodes)]
        for ask in asks:
            self.fields[_ANSWER + ask["key"]] = ParsedText(
                partial(json_or_text, what="The answer"),
                label=_ANSWER_LABELS.get(ask["kind"], "Your answer"),
                help_text=_ANSWER_HINTS.get(ask["kind"], "Text or JSON"),
                widget=forms.Textarea({"class": "mono", "rows": 2}),
            )

    def field_for(self, ask: Mapping[str, Any]) -> forms.BoundField:
        return self[_ANSWER + ask["key"]]

    def clean_node(self) -> str:
        node: str = self.cleaned_data["node"]
        if self.cleaned_data.get("action") == "to_node" and not node:
            raise forms.ValidationError("Choose the node to run to.")
        return node

    def answers(self) -> dict[str, Value]:
        """Returns the answers by key. An answer that the fork no longer asks for is among them, so it is refused."""
        given = (name for name in self.data if name.startswith(_ANSWER) and self.data[name].strip())
        return {name.removeprefix(_ANSWER): self.cleaned_data.get(name) for name in given}

    def until(self) -> str:
        """Returns where the fork is to pause next."""
        places: dict[str, str] = {"step": ONE_STEP, "to_node": self.cleaned_data["node"]}
        return places.get(self.cleaned_data["action"], "")


class ExportForm(EditorRowsForm):
    outcome = forms.ChoiceField(label="The run")

    def __init__(self, *arguments: Any, is_paused: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        outcome = self.fields["outcome"]
        assert isinstance(outcome, forms.ChoiceField)
        outcome.choices = [
            ("finished", "finishes"),
            ("interrupted", "stops at a question"),
            *([("paused", "gets as far as this fork")] if is_paused else []),
            ("no_error", "raises no error"),
        ]


class NewReplayForm(PageForm):
    # This is no ChoiceField, so that a source on which the user lacks the role is denied, and audited.
    source = forms.CharField(widget=forms.Select)
    status = forms.ChoiceField(required=False, choices=[("", "any"), *((name, name) for name in STATUSES[:4])])
    limit = forms.IntegerField(
        label="The newest",
        initial=100,
        min_value=1,
        max_value=MAX_LISTED,
        widget=forms.TextInput({"size": 6, "inputmode": "numeric"}),
        error_messages=dict.fromkeys(("required", "invalid", "min_value", "max_value"), BAD_COUNT),
    )
    base = ParsedText(
        bases.ref,
        widget=forms.TextInput({"class": "mono", "size": 14, "placeholder": "found unaided", "autocomplete": "off"}),
    )
    live = forms.BooleanField(required=False, label="Ask the live model where a request has changed")

    def __init__(self, sources: Sequence[str], data: QueryDict | None = None) -> None:
        super().__init__(data)
        self.fields["source"].widget.choices = [(name, name) for name in sources]


class ReplayQuery(PageForm):
    verdict = ExactText(required=False)
    cause = ExactText(required=False)
    offset = WholeNumber()


class CancelForm(PageForm):
    action = Action("cancel")
