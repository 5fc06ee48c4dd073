"""Fits a form to an open question's payload, and reads the answer from the filled-in form."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import json_or_text, parse_json
from agentdebug.masking import mask
from checkpoints.history.paths import MISSING
from checkpoints.history.queries.summaries import call_line, line
from checkpoints.history.steps import Question
from checkpoints.history.values import Value, fields_of, form_of, walk
from checkpoints.threads.edits import is_masked, unmasked

MASKED_ANSWER = "The answer holds a masked value. Write the value out, or use the question's form."
_CHOICES = 30
_DEPTH = 4
_INBOX = {"accept": "allow_accept", "edit": "allow_edit", "response": "allow_respond", "ignore": "allow_ignore"}


@dataclass
class Blank:
    """A blank is a place in an answer that the person fills in."""

    label: str
    kind: str = "text"  # or `json`
    required: bool = True
    choices: list[Value] = field(default_factory=list)
    start: Value = MISSING  # the real value that they edit


@dataclass
class Option:
    label: str
    answer: Value  # with blanks in it


@dataclass
class Part:
    """A part is one decision. Most questions have just one."""

    title: str
    options: list[Option]


@dataclass
class Form:
    name: str
    parts: list[Part]
    wrapper: str = ""  # how the parts' answers travel: alone, as a `list`, or as `decisions`


def form_for(question: Question) -> Form:
    name, payload = f"answer-{question.id}", fields_of(question.value) or {}
    listed = question.value if type(question.value) is list else [question.value]
    if parts := list(_tool_reviews(payload)):
        return Form(name, parts, "decisions")
    if listed and all(type(item) is dict and type(item.get("action_request")) is dict for item in listed):
        return Form(name, list(map(_inbox_request, listed)), "list")
    offered: list[Value] = next(
        (payload[key] for key in ("answers", "options", "choices") if type(payload.get(key)) is list), []
    )
    schema = _plain(question.schema)
    options = list(_options(schema, schema, payload)) if type(schema) is dict else []
    options = options or [Option(_said(choice), choice) for choice in offered]
    return Form(name, [Part("", options[:_CHOICES])] if options else [])


def _plain(value: Value) -> Value:
    """Turns a stored schema back into plain dicts. It is stored as a map, because some of its keys start with $."""
    if type(value) is list:
        return [_plain(item) for item in value]
    fields = fields_of(value) if form_of(value) in (None, "$map") else None
    return value if fields is None else {key: _plain(part) for key, part in fields.items()}


def _said(value: Value) -> str:
    return (
        {True: "Yes", False: "No"}[value]
        if type(value) is bool
        else mask(value)
        if type(value) is str
        else line(mask(value))
    )


def _tool_reviews(payload: Mapping[Any, Value]) -> Iterator[Part]:
    """Yields a part for each call that LangChain's human-in-the-loop middleware asks about."""
    requests, configs = payload.get("action_requests"), payload.get("review_configs")
    if type(requests) is not list or not all(type(request) is dict for request in requests):
        return
    allowed = {str(c.get("action_name")): c.get("allowed_decisions") for c in configs or () if type(c) is dict}
    for request in requests:
        name, arguments = request.get("name"), request.get("args", request.get("arguments"))
        edited = {"name": name, "args": Blank("Arguments", "json", start=arguments)}
        more: dict[str, Value] = {
            "edit": {"edited_action": edited},
            "reject": {"message": Blank("Why, for the model", required=False)},
            "respond": {"message": Blank("What the tool is to return")},
        }
        kinds = [str(kind) for kind in allowed.get(str(name)) or ("approve", "reject")]
        options = [Option(kind.capitalize(), {"type": kind, **more.get(kind, {})}) for kind in kinds]
        yield Part(call_line(mask({"name": name, "args": arguments})), options)


def _inbox_request(item: Value) -> Part:
    """Returns the part for a HumanInterrupt of Agent Inbox."""
    request, config = item["action_request"], fields_of(item.get("config")) or {}
    edited = {"action": request.get("action"), "args": Blank("Arguments", "json", start=request.get("args"))}
    arguments = {"accept": request, "edit": edited, "response": Blank("Your response"), "ignore": None}
    kinds = [kind for kind, flag in _INBOX.items() if config.get(flag, not config)]
    options = [Option(kind.capitalize(), {"type": kind, "args": arguments[kind]}) for kind in kinds]
    return Part(call_line(mask({"name": request.get("action"), "args": request.get("args")})), options)


def _resolved(schema: Value, root: Value) -> dict[str, Value]:
    if type(schema) is dict and type(schema.get("$ref")) is str and type(root.get("$defs")) is dict:
        schema = root["$defs"].get(schema["$ref"].rpartition("/")[2])
    return schema if type(schema) is dict else {}


def _choices(schema: dict[str, Value]) -> list[Value]:
    listed = schema.get("enum") if type(schema.get("enum")) is list else []
    return [schema["const"]] if "const" in schema else listed or [True, False] * (schema.get("type") == "boolean")


def _options(schema: Value, root: Value, payload: Mapping[Any, Value]) -> Iterator[Option]:
    variants = schema.get("oneOf") or schema.get("anyOf")
    for variant in (_resolved(variant, root) for variant in (variants if type(variants) is list else [schema])):
        if choices := _choices(variant):
            yield from (Option(_said(choice), choice) for choice in choices)
        elif variant.get("type") not in (None, "null"):
            answer = _template(variant, root, payload, "Your answer", True, _DEPTH)
            fixed = [part for part in answer.values() if type(part) is str] if type(answer) is dict else []
            yield Option(fixed[0].capitalize() if fixed else str(variant.get("title") or "Answer"), answer)


def _template(schema: Value, root: Value, payload: Mapping[Any, Value], name: str, required: bool, depth: int) -> Value:
    schema = _resolved(schema, root)
    if "const" in schema:
        return schema["const"]
    if name == "args" and "args" in payload:  # a tool's call, to be edited
        return Blank("Arguments", "json", start=payload["args"])
    if type(properties := schema.get("properties")) is dict and properties and required and depth:
        needed = schema.get("required") if type(schema.get("required")) is list else ()
        return {key: _template(part, root, payload, key, key in needed, depth - 1) for key, part in properties.items()}
    kind = "text" if schema.get("type") == "string" else "json"
    return Blank(str(schema.get("title") or name), kind, required, _choices(schema)[:_CHOICES])


def _blanks(answer: Value) -> list[Blank]:
    return [item for item in walk(answer) if isinstance(item, Blank)]


def part_names(form: Form) -> list[str]:
    return [f"part-{form.name}-{n}" for n in range(len(form.parts))]


def shown(form: Form, typed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the form's parts for the template, masked, and with what was typed before."""

    def blank(name: str, of: Blank) -> dict[str, Any]:
        start = "" if of.start is MISSING else json.dumps(mask(of.start), indent=2, ensure_ascii=False)
        choices = [(str(n), _said(choice)) for n, choice in enumerate(of.choices)]
        return {
            "name": name,
            "label": mask(of.label),
            "of": of.kind,
            "required": of.required,
            "choices": choices,
            "text": typed.get(name, start),
        }

    def option(name: str, number: int, of: Option) -> dict[str, Any]:
        blanks = [blank(f"{name}-{number}-{n}", item) for n, item in enumerate(_blanks(of.answer))]
        return {"value": number, "label": mask(of.label), "chosen": typed.get(name) == str(number), "blanks": blanks}

    return [
        {"name": name, "title": part.title, "options": [option(name, n, item) for n, item in enumerate(part.options)]}
        for name, part in zip(part_names(form), form.parts, strict=True)
    ]


def answer_from(form: Form, typed: Mapping[str, Any]) -> Value:
    """Returns the answer that the filled-in form gives, or MISSING if the question was left alone."""
    names = part_names(form)
    if typed.get(form.name, "").strip():
        if any(typed.get(name) for name in names):
            raise BadInput("Choose an answer or write your own, not both.")
        return json_or_text(typed[form.name], "The answer")
    if not any(typed.get(name) for name in names):
        return MISSING
    answers = [decision_from(name, part, typed) for name, part in zip(names, form.parts, strict=True)]
    return {"decisions": answers} if form.wrapper == "decisions" else answers if form.wrapper else answers[0]


def decision_from(name: str, part: Part, typed: Mapping[str, Any]) -> Value:
    """Returns the option that was chosen for one part, with its blanks filled in."""
    if (chosen := typed.get(name, "")) not in [str(n) for n in range(len(part.options))]:
        raise BadInput(f"Decide on {part.title or 'the question'} too.")
    answer = part.options[int(chosen)].answer
    texts = {id(blank): typed.get(f"{name}-{chosen}-{n}", "") for n, blank in enumerate(_blanks(answer))}
    return _filled(answer, texts)


def _filled(answer: Value, texts: dict[int, str]) -> Value:
    if type(answer) is dict:
        return {key: value for key, part in answer.items() if (value := _filled(part, texts)) is not MISSING}
    if not isinstance(answer, Blank):
        return answer
    if not (text := texts[id(answer)].strip().replace("\r\n", "\n")):
        if answer.required:
            raise BadInput(f"Fill in {mask(answer.label)}.")
        return MISSING
    if answer.choices and text in map(str, range(len(answer.choices))):
        return answer.choices[int(text)]
    value = text if answer.kind == "text" else parse_json(text, mask(answer.label))
    return value if answer.start is MISSING else unmasked(answer.start, value, "arguments")


def holds_mask(value: Value) -> bool:
    """Tells whether the mark of a masked secret stands anywhere in the value, be it in a key."""
    keys = [key for item in walk(value) if type(item) is dict for key in item]
    return any(map(is_masked, walk([value, keys])))


def fault_in(question: Question, answer: Value) -> str | None:
    """Returns what is wrong with an answer, or None.

    An answer is stored before the node reads it, so a bad one would fail the thread again on every later resume.
    """
    if holds_mask(answer):
        return MASKED_ANSWER
    if (form := form_for(question)).wrapper != "decisions":
        return _schema_fault(_plain(question.schema), answer)
    decisions = answer.get("decisions") if type(answer) is dict else None
    if type(decisions) is not list or len(decisions) != len(form.parts):
        return f'The answer must be {{"decisions": [...]}}, with one for each of the {len(form.parts)} calls.'
    for decision, part in zip(decisions, form.parts, strict=True):
        kinds = [option.answer["type"] for option in part.options]
        if type(decision) is not dict or decision.get("type") not in kinds:
            return f"The decision on {part.title} needs a type that is one of: {', '.join(kinds)}."
    return None


def _schema_fault(schema: Value, answer: Value) -> str | None:
    """Returns how the answer breaks the schema. A schema that cannot be used, or a non-JSON type, is not judged."""
    if type(schema) is not dict or any(map(form_of, walk(answer))):
        return None
    try:
        # With an empty registry, a reference to another document is never fetched.
        error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(answer))
    except Exception:
        return None
    if error is None:
        return None
    wanted = f"{error.validator} {json.dumps(error.validator_value)[:200]}"
    place = error.json_path.replace("$", "answer", 1)
    return f"`{place}` does not fit the question's schema, which asks for {mask(wanted)}."
