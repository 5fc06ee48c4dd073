"""Decides which of a call's arguments count, tells two calls apart by them, and prepares them for storing."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .values import as_json, digest, is_plain

_FRAMEWORK_TYPES = {"Runtime", "ToolRuntime", "BaseStore", "BaseCallbackManager", "BaseRunManager", "RunnableConfig"}
_FRAMEWORK_MARKS = {"InjectedState", "InjectedStore", "InjectedToolCallId"}
_CREWAI_OWNERS = ("BaseTool", "Flow")  # the `self` of a guarded `_run`, or of a flow's own method
_SECRET = re.compile(
    r"(?i)(passw(or)?d|passphrase|secret|(api|private|access|secret).?key|(access|refresh|auth|api|bearer).?token"
    r"|authorization|credentials?|cookie)$"
)
_LEFT_OUT_IN_VERSION_1 = ("config", "runtime", "callbacks", "run_manager", "store", "state", "tool_call_id", "self")


def _framework_names(thing: Any) -> set[str]:
    """Returns the names of the LangChain and LangGraph classes that a class or a value derives from."""
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    return {kind.__name__ for kind in kinds if kind.__module__.startswith(("langchain", "langgraph"))}


def _marks_injection(hint: Any) -> bool:
    names = _framework_names(typing.get_origin(hint) or hint)
    # One field of the state, such as the account, does say what the effect is.
    is_mark = names & _FRAMEWORK_MARKS and not getattr(hint, "field", None)
    parts = (
        typing.get_args(hint) if typing.get_origin(hint) in (typing.Annotated, typing.Union, types.UnionType) else ()
    )
    return bool(names & _FRAMEWORK_TYPES or is_mark) or any(map(_marks_injection, parts))


def is_injected(function: Callable[..., Any], parameter: inspect.Parameter, value: Any) -> bool:
    """Returns whether the framework supplied the argument. Only its type counts, never its name."""
    if any(kind.__module__.startswith("crewai.") and kind.__name__ in _CREWAI_OWNERS for kind in type(value).__mro__):
        return True
    hint = parameter.annotation
    if isinstance(hint, str):
        with suppress(Exception):  # its type may be imported only for the type checker
            hint = eval(hint, getattr(inspect.unwrap(function), "__globals__", {}))
    configurable = value.get("configurable") if type(value) is dict else None
    is_config = isinstance(configurable, dict) and "__pregel_task_id" in configurable
    return is_config or bool(_framework_names(value) & _FRAMEWORK_TYPES) or _marks_injection(hint)


def identity_of(tool: str, arguments: dict[str, Any], bound: "Mapping[str, Any] | None" = None) -> str:
    """Returns a digest that is equal only for arguments that are equal in type and content.

    `bound` is what the function has closed over. Raises TypeError for an argument whose content cannot be read.
    """
    if is_plain(arguments) and not bound:
        return digest(arguments)
    forms = {}
    for name, value in arguments.items():
        try:
            forms[name] = _whole(value, ())
        except Exception:
            raise TypeError(
                f"{tool}() was not sent: the ledger cannot tell one `{name}` (a {type(value).__name__}) from another."
                " Name the arguments that count with identity=[...]."
            ) from None
    return digest(forms, bound or {})


def first_identity_of(arguments: dict[str, Any]) -> str:
    """Returns the digest that version 1 of the ledger stored for these arguments. Others may share it."""

    def counts(name: str, value: Any) -> bool:
        return name not in _LEFT_OUT_IN_VERSION_1 or (name != "tool_call_id" and isinstance(value, str | int | float))

    return digest({name: value for name, value in arguments.items() if counts(name, value)})


def _whole(value: Any, around: tuple[int, ...]) -> Any:
    """Returns JSON that holds all of a value. Raises for a value with no content to read, such as a connection."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind in (bytes, bytearray):
        return [kind.__name__, value.hex()]
    if id(value) in around:
        return ["itself", around.index(id(value))]
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        if getattr(value, "__closure__", None) or value.__name__ == "<lambda>":
            raise TypeError
        owner = getattr(value, "__self__", None)
        return ["name", value.__qualname__, None if inspect.ismodule(owner) else _whole(owner, around)]
    inner = (*around, id(value))
    if kind in (list, tuple):
        return [kind.__name__, *(_whole(item, inner) for item in value)]
    if kind in (dict, set, frozenset, types.MappingProxyType):
        items = value.items() if isinstance(value, Mapping) else value
        return [kind.__name__, *sorted(json.dumps(_whole(item, inner)) for item in items)]
    if hasattr(kind, "__pydantic_fields_set__"):
        # Which of its fields were given, and which are defaults, does not survive a checkpoint.
        parts = [kind, vars(value), value.__pydantic_extra__, value.__pydantic_private__]
    else:
        reduced = value.__reduce_ex__(4)
        parts = [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(rest or ()) for rest in reduced[3:5])]
    return ["object", kind.__qualname__, _whole(parts, inner)]


def stored(arguments: dict[str, Any]) -> str:
    """Returns the arguments as JSON, for people and for lookups. A value under a secret's name becomes asterisks."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: "**********" if _SECRET.search(key) and part else hidden(part) for key, part in value.items()}
        return [hidden(item) for item in value] if isinstance(value, list) else value

    return as_json(hidden({name: json.loads(as_json(value, sort_keys=False)) for name, value in arguments.items()}))
