"""Fills the form of a resume with what an earlier proposal said. Only masked values are put into it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import json_or_text
from agentdebug.masking import mask, mask_text
from checkpoints.history.paths import MISSING
from checkpoints.history.steps import Question
from checkpoints.history.values import Value, same
from checkpoints.production.models import Resume
from checkpoints.production.resumes import answer_forms
from checkpoints.production.resumes.answer_forms import Blank, Form, Part

_LOST_IN_A_BOX = re.compile("[\0-\x08\x0b-\x1f]")


@dataclass
class Refill:
    earlier: Resume
    typed: dict[str, str]  # by the name of each field
    left_out: int = 0  # the answers whose questions the thread no longer asks
    masked: bool = False  # a person has to write something out again


def refill_from(earlier: Resume, questions: Sequence[Question], shown: list[dict[str, Any]]) -> Refill:
    """`shown` has the open questions as the preflight describes them."""
    answers, context = mask(earlier.answers), mask(earlier.context)
    typed = {"reason": mask_text(earlier.reason), "context": "" if context is None else _as_json(context)}
    refill = Refill(earlier, typed, len(answers), answer_forms.holds_mask(context))
    # A node's next question has the same id, so the id alone does not tell that it is the same question.
    then, now = (
        {question["id"]: question["value"] for question in mask(described)}
        for described in (earlier.plan.get("questions", []), shown)
    )
    for question in questions:
        if (id_ := str(question.id)) in answers and id_ in then and id_ in now and same(then[id_], now[id_]):
            form = answer_forms.form_for(question)
            chosen = _chosen(form, earlier.answers[id_], answers[id_])
            refill.typed |= chosen or {form.name: _as_text(answers[id_])}
            refill.masked |= not chosen and answer_forms.holds_mask(answers[id_])
            refill.left_out -= 1
    return refill


def _chosen(form: Form, real: Value, masked: Value) -> dict[str, str]:
    """Returns the choices and blanks that give exactly the real answer, or nothing if the form has none that do.

    An edited call gets its masked parts back from the question, which is wrong if the person had changed a secret.
    """
    typed: dict[str, str] = {}
    pieces = zip(answer_forms.part_names(form), form.parts, _pieces(form, real), _pieces(form, masked), strict=False)
    for name, part, real_piece, masked_piece in pieces:
        typed |= next((way for way in _ways(name, part, masked_piece) if _gives(name, part, way, real_piece)), {})
    try:
        return typed if same(answer_forms.answer_from(form, typed), real) else {}
    except BadInput:
        return {}


def _pieces(form: Form, answer: Value) -> list[Value]:
    """Splits an answer into one piece for each part."""
    if not form.wrapper:
        return [answer]
    listed = answer.get("decisions") if form.wrapper == "decisions" and type(answer) is dict else answer
    return listed if type(listed) is list else []


def _ways(name: str, part: Part, piece: Value) -> Iterator[dict[str, str]]:
    """Yields each option of the part, with its blanks filled from the piece."""
    for number, option in enumerate(part.options):
        texts = list(_blank_texts(option.answer, piece))
        if not any(map(_LOST_IN_A_BOX.search, texts)):
            yield {name: str(number), **{f"{name}-{number}-{n}": text for n, text in enumerate(texts)}}


def _gives(name: str, part: Part, typed: Mapping[str, str], piece: Value) -> bool:
    try:
        return same(answer_forms.decision_from(name, part, typed), piece)
    except BadInput:
        return False


def _blank_texts(template: Value, piece: Value) -> Iterator[str]:
    if type(template) is dict:
        for key, inner in template.items():
            yield from _blank_texts(inner, piece.get(key, MISSING) if type(piece) is dict else MISSING)
    elif isinstance(template, Blank):
        if template.choices or piece is MISSING:
            yield next((str(n) for n, choice in enumerate(template.choices) if same(choice, piece)), "")
        else:
            yield piece if template.kind == "text" and type(piece) is str else _as_json(piece)


def _as_text(answer: Value) -> str:
    """Returns the answer as a person would type it: as plain text if that is read back unchanged, or else as JSON."""
    try:
        plain = type(answer) is str and not _LOST_IN_A_BOX.search(answer) and json_or_text(answer, "") == answer
    except BadInput:
        plain = False
    return str(answer) if plain else _as_json(answer)


def _as_json(value: Value) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
