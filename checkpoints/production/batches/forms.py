"""The forms of the pages of batches."""

from typing import Any

from django import forms

from agentdebug.core.parsing import parse_context
from agentdebug.web.forms import ExactText, PageForm, WholeNumber
from checkpoints.production.batches.proposals import MAX_PER_MINUTE, MAX_THREADS
from checkpoints.production.common.forms import OffsetQuery, ReasonField, code_box


class NewBatchQuery(PageForm):
    """The threads come from an inbox `group`, from a state `shape`, or from the batch that they were `repaired_by`.

    With `like`, they are those that an earlier batch left undone, and the form starts from that batch's terms.
    """

    source = ExactText(required=False)
    group = WholeNumber()
    shape = ExactText(required=False)
    repaired_by = WholeNumber()
    like = WholeNumber()


class MembersQuery(OffsetQuery):
    only = ExactText(required=False)  # a member's state


class BatchForm(PageForm):
    """`what` says which of `contexts`, `as_node` and `migration` counts. The page hides the others."""

    what = forms.ChoiceField(
        choices=[(name, name) for name in ("fix", "resume", "set", "migration")],
        error_messages=dict.fromkeys(("required", "invalid_choice"), "Choose what to do with each thread."),
    )
    contexts = ExactText(
        label="Runtime contexts",
        help_text="JSON, if the graph takes a context. Give each thread's own under its id.",
        required=False,
        widget=code_box(2, placeholder='{"support-7": {"account": "acme"}}'),
    )
    as_node = ExactText(required=False, strip=True)
    migration = ExactText(
        label="Function",
        help_text="In the project. It takes the state as a dict and returns the new one, and only ever runs in the"
        " sandbox.",
        required=False,
        strip=True,
        widget=forms.TextInput({"class": "mono", "placeholder": "./migrations.py:to_v2"}),
    )
    per_minute = forms.IntegerField(
        label="At most this many a minute", min_value=1, max_value=MAX_PER_MINUTE, initial=30
    )
    failures_allowed = WholeNumber(label="Failures to put up with", max_value=MAX_THREADS, initial=0)
    pause_after_first = forms.BooleanField(label="Pause after the first, so that I can look at it", required=False)
    include_uncertain = forms.BooleanField(
        label="Include threads whose preflight cannot tell, or whose rehearsal raises a doubt", required=False
    )
    reason = ReasonField()

    def clean(self) -> dict[str, Any]:
        given, contexts = self.cleaned_data, None
        if given.get("what") == "resume":
            with self.refusals("contexts"):
                contexts = parse_context(given["contexts"])
        elif given.get("what") == "migration" and not given["migration"]:
            self.add_error("migration", "Name the function, such as ./migrations.py:to_v2.")
        return {**given, "contexts": contexts}
