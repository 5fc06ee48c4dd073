"""The forms for open questions, from the payloads that LangChain and its neighbours make."""

from typing import Literal

import pytest
from langchain.agents.middleware.human_in_the_loop import _decision_schema
from pydantic import BaseModel, TypeAdapter

from agentdebug.core.errors import BadInput
from checkpoints.history.paths import MISSING
from checkpoints.history.steps import Question
from checkpoints.history.values import mapping
from checkpoints.production.resumes import answer_forms

CALL = {"name": "refund", "args": {"cents": 4200, "api_key": "hunter2"}}


def stored(value):
    if isinstance(value, dict):
        return mapping([(key, stored(part)) for key, part in value.items()])
    return list(map(stored, value)) if isinstance(value, list) else value


def answer(value, *choices, schema=None):
    """Each choice is an option's label and what is typed into its blanks, by their labels."""
    form = answer_forms.form_for(Question("q", value, schema and stored(TypeAdapter(schema).json_schema())))
    parts, typed = answer_forms.shown(form, {}), {}
    assert "hunter2" not in repr(parts)
    for part, (label, texts) in zip(parts, choices, strict=False):
        (option,) = (option for option in part["options"] if option["label"] == label)
        typed[part["name"]] = str(option["value"])
        for blank in option["blanks"]:
            text = texts.get(blank["label"], blank["text"])
            text = text(blank["text"]) if callable(text) else text
            typed[blank["name"]] = {label: value for value, label in blank["choices"]}.get(text, text)
    return answer_forms.answer_from(form, typed)


def lower(text):
    return text.replace("4200", "42")


def test_each_call_of_a_review_gets_a_decision_and_an_edit_keeps_what_is_masked():
    configs = [{"action_name": "refund", "allowed_decisions": ["approve", "edit", "reject"]}]
    review = {"action_requests": [CALL, CALL], "review_configs": configs}
    edited = {"type": "edit", "edited_action": {"name": "refund", "args": {"cents": 42, "api_key": "hunter2"}}}
    given = answer(review, ("Edit", {"Arguments": lower}), ("Reject", {}))
    assert given == {"decisions": [edited, {"type": "reject"}]}
    assert answer(review) is MISSING
    with pytest.raises(BadInput, match="Decide on refund"):
        answer(review, ("Approve", {}))

    question = Question("q", review)
    assert answer_forms.fault_in(question, given) is None
    for bad in ("yes", {"decisions": [{"type": "approve"}]}, {"decisions": [{"type": "respond"}] * 2}):
        assert answer_forms.fault_in(question, bad)


def test_a_response_schema_gives_the_fields():
    class Verdict(BaseModel):
        approved: bool
        tier: Literal["gold", "silver"]
        cents: int
        note: str = ""

    typed = {"Approved": "No", "Tier": "gold", "Cents": "12"}
    assert answer("Well?", ("Verdict", typed), schema=Verdict) == {"approved": False, "tier": "gold", "cents": 12}
    assert answer("Well?", ("Yes", {}), schema=bool) is True
    with pytest.raises(BadInput, match="Fill in Cents"):
        answer("Well?", ("Verdict", {**typed, "Cents": ""}), schema=Verdict)

    decision = _decision_schema(["approve", "edit"], "refund")
    given = answer({"type": "tool_approval", **CALL}, ("Edit", {"Arguments": lower}), schema=decision)
    assert TypeAdapter(decision).validate_python(given)["edited_action"]["args"] == {"cents": 42, "api_key": "hunter2"}


def test_inbox_requests_and_plain_choices():
    request = {"action_request": {"action": "send", "args": {}}, "config": {"allow_respond": True}}
    assert answer([request], ("Response", {"Your response": "123"})) == [{"type": "response", "args": "123"}]
    assert answer({"question": "Which?", "options": ["red", 7]}, ("7", {})) == 7
