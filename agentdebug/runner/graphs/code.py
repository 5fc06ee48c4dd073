"""Fingerprints the project's code and constants that a tool or node can reach, to tell whether they have changed."""

import ast
import dataclasses
import datetime as dt
import decimal
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import pathlib
import re
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.pregel import Pregel

from ..sandbox import origins, scopes

_FRAMEWORKS = ("langchain", "langgraph", "deepagents")
_PRINTABLE = (pathlib.PurePath, decimal.Decimal, dt.date, dt.timedelta, uuid.UUID, re.Pattern, enum.Enum, range)
# A framework's objects hold these too, but what a tool or node does is not in them.
_ASIDES = re.compile(r"description|args_schema|callbacks?|metadata|tags|config|cache|profile|.*client|_.*|.*_schema")
_WHOLE_OBJECT = {"getattr", "vars", "asdict", "model_dump", "model_dump_json", "dict", "__dict__"}
_PLAIN_BASES = ("builtins", "abc", "typing", "pydantic", "pydantic_settings", "enum")
_MAX_DEPTH, _MAX_REMEMBERED, _SHORT_TEXT = 24, 200_000, 200


@dataclasses.dataclass
class Reach:
    """Holds all of the project that one tool or node may use."""

    digests: dict[str, list[str]]  # by label, such as "tools.py: refund"
    files: set[str]
    names: set[str]  # of the variables and attributes in its code
    texts: dict[str, None]  # its short strings, the nearest first
    graphs: list[Any]

    @property
    def has_own_code(self) -> bool:
        """Tells whether any of the code is the project's, and not a library's."""
        return any(self.files)

    @property
    def words(self) -> set[str]:
        """Returns the names in the code, and those of its strings that are not prose, such as keys and patterns."""
        return self.names | {origins.without_roots(text) for text in self.texts if " " not in text or "\\" in text}

    def mentions(self, file: str) -> bool:
        """Tells whether the code is in that file, or may open it."""
        path = pathlib.PurePath(file)
        if file in self.files or path.suffix == ".py":
            return file in self.files
        # It may build the name, as in `Path("rules").glob("*.md")`.
        in_folder = path.parent.name and any(path.parent.name in text.split("/") for text in self.texts)
        patterns = ("*", "*" + path.suffix, "*.*")
        of_kind = path.suffix in self.texts or any(text.endswith(patterns) for text in self.texts)
        lists = bool(self.names & {"listdir", "iterdir", "scandir", "walk"})
        return any(text.endswith(path.name) for text in self.texts) or bool(in_folder and (of_kind or lists))


class Fingerprints:
    """Keeps the digests of tools and nodes under any key, as JSON in which each distinct set stands once."""

    def __init__(self, table: "dict[str, Any] | None" = None) -> None:
        self.table = {} if table is None else table

    def add(self, key: str, reach: Reach) -> None:
        name = hashlib.sha256(repr(sorted(reach.digests.items())).encode()).hexdigest()[:16]
        self.table |= {key: name, name: reach.digests}

    def get(self, key: str) -> "dict[str, list[str]] | None":
        return self.table[self.table[key]] if key in self.table else None


def differences(old: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> list[str]:
    """Returns the labels of what was changed, added or removed, but not of what only moved to another file."""
    sides = [{label: (label.partition(": ")[2], *side[label]) for label in side} for side in (old, new)]
    moved = set.intersection(*({side[label] for label in side.keys() - other} for side, other in (sides, sides[::-1])))
    changed = (label for label in old.keys() | new.keys() if old.get(label) != new.get(label))
    return sorted(label for label in changed if not all(side[label] in moved for side in sides if label in side))


def _file_of(value: Any) -> str:
    """Returns the project's file that defines a module, function or class, or an empty string."""
    if isinstance(value, types.FunctionType):
        return origins.project_name(value.__code__.co_filename)
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    known = getattr(module, "__dict__", {})
    return origins.project_name(str(known.get("__file__") or next(iter(known.get("__path__", ())), "<>")))


class _Part:
    """Describes one function, constant or attribute. It links to the other parts that it uses, and omits them."""

    def __init__(self, label: str = "", file: str = "") -> None:
        self.label, self.file, self.digest = label, file, ""
        self.links: list[tuple[Any, str]] = []  # an owner, and the name of its member or "" for itself
        self.owners: list[Any] = []  # modules, classes and objects, whose members count where they are named
        self.names: set[str] = set()
        self.texts: set[str] = set()
        self.graphs: list[Any] = []
        self.opaque = False  # it holds a library's object, of which we see nothing
        self._seen: dict[int, Any] = {}  # the values are held, so that no id is used again

    def holding(self, *forms: Any) -> "_Part":
        self.digest = hashlib.sha256(origins.without_roots(ascii(forms)).encode()).hexdigest()[:16]
        return self

    def form(self, value: Any, depth: int = 0) -> Any:
        """Returns plain data that is equal in two processes if the value is."""
        kind = type(value)
        if value is None or kind in (str, int, float, bool, bytes) or issubclass(kind, _PRINTABLE):
            text = str(getattr(value, "pattern", value))
            if kind not in (int, float, bool) and len(text) < _SHORT_TEXT:
                self.texts.add(text)
            return kind.__name__, text, str(value.value) if issubclass(kind, enum.Enum) else ""
        if issubclass(kind, types.ModuleType | type | types.FunctionType) and _file_of(value):
            self.owners += [] if kind is types.FunctionType else [value]
            self.links += [] if issubclass(kind, types.ModuleType) else [(value, "")]
            return value.__name__
        if issubclass(kind, types.ModuleType | type | types.BuiltinFunctionType):
            return value.__name__
        if _file_of(kind) and not issubclass(kind, dict | tuple):
            self.owners += [value, kind]
            return kind.__name__
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return kind.__name__
        self._seen[id(value)] = value
        if issubclass(kind, set | frozenset):
            return sorted(ascii(self.form(item, depth + 1)) for item in value)
        return kind.__name__, [self.form(part, depth + 1) for part in self._parts(value)]

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, dict | types.MappingProxyType):
            return [part for pair in list(value.items()) for part in pair]
        if issubclass(kind, list | tuple):
            return list(value)
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is types.FunctionType:
            return [value.__qualname__, *_closure(value)]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is property:
            return [value.fget]
        if issubclass(kind, Pregel):
            self.graphs.append(value)
            return [part for name, node in value.nodes.items() for part in (name, node.bound, *routes(node.writers))]
        fields = _fields(value)
        if kind.__module__.startswith(_FRAMEWORKS) or kind is types.SimpleNamespace:
            kept = {name: part for name, part in fields.items() if not _ASIDES.fullmatch(name)}
            if issubclass(kind, BaseMessage):
                kept.pop("id", None)
            if isinstance(schema := fields.get("args_schema"), type) and _file_of(schema):
                kept["args_schema"] = schema  # its validators run before the tool does
            return [kept, *(fields[name] for name in ("_tools_by_name", "_default_config") if name in fields)]
        wrapped = [fields[name] for name in ("__wrapped__", "func") if name in fields]
        self.opaque |= not wrapped
        return [value.__func__] if kind in (staticmethod, classmethod) else wrapped

    def code(self, code: types.CodeType, module: Any) -> list[Any]:
        """Returns the code's instructions, without comments, docstrings and line numbers."""
        self.names.update(code.co_names)
        instructions: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        constants: list[Any] = [None, 0, None]
        for instruction in dis.get_instructions(code):
            name, argument = instruction.opname, instruction.argval
            if name in ("LOAD_GLOBAL", "LOAD_NAME") and argument in getattr(module, "__dict__", ()):
                self.links.append((module, argument))
            elif name == "IMPORT_NAME":
                self.imports("." * constants[-2] + argument, constants[-1] or (), module)
            elif name == "BUILD_SET":
                self.names.add("set")
            if isinstance(argument, types.CodeType):
                argument = self.code(argument, module)
            elif name in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT"):
                constants.append(argument)
                self._seen.pop(id(argument), None)
                if "import_module" in code.co_names and type(argument) is str:
                    self.imports(argument, (), module)
                argument = self.form(argument)
            instructions += [] if name in ("NOP", "EXTENDED_ARG") else [name, argument]
        return instructions

    def imports(self, name: str, members: Any, module: Any) -> None:
        """Follows an import to the project's own modules, which may have to be loaded for that."""
        with suppress(Exception), scopes.entered(scopes.Scope()):
            name = importlib.util.resolve_name(name, module.__package__)
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and origins.project_name(spec.origin or next(iter(spec.submodule_search_locations or ()))):
                self.owners += [__import__(name, fromlist=list(members)), importlib.import_module(name)]


def routes(writers: Any) -> Iterator[Any]:
    """Yields the edges and routers that follow a node. Its other writers hold the whole graph, and are left out."""
    for writer in writers:
        channels = (getattr(entry, "channel", "") for entry in getattr(writer, "writes", ()))
        yield from (channel for channel in channels if channel.startswith(("branch:", "join:")))
        if hasattr(branch := getattr(getattr(writer, "func", None), "__self__", None), "ends"):
            yield from (branch.path, branch.ends)  # type: ignore[union-attr]


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _fields(value: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        return dict(object.__getattribute__(value, "__dict__"))
    slots = getattr(type(value), "__slots__", ()) if dataclasses.is_dataclass(value) else ()
    return {name: getattr(value, name, None) for name in slots}


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    with suppress(OSError, SyntaxError, ValueError):
        return ast.parse(pathlib.Path(file).read_bytes()).body
    return []


def _made_by(part: _Part, module: Any, name: str) -> Iterator[str]:
    """Yields the statements that make and set up a module's variable, for a value that cannot itself be read."""
    for statement in _statements(vars(module).get("__file__") or ""):
        if isinstance(statement, ast.ImportFrom) and any(name == (a.asname or a.name) for a in statement.names):
            part.imports("." * statement.level + (statement.module or ""), (), module)
            part.names.update(alias.name for alias in statement.names if name == (alias.asname or alias.name))
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr) and re.match(
            rf"{name}\b", ast.unparse(statement)
        ):
            used = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
            part.links += [(module, other) for other in used if other in vars(module)]
            part.names.update(node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
            constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
            part.texts.update(text for text in constants if type(text) is str and len(text) < _SHORT_TEXT)
            yield ast.dump(statement)


def _described(owner: Any, name: str) -> _Part:
    definer = owner if isinstance(owner, types.ModuleType | type | types.FunctionType) else type(owner)
    title = "" if isinstance(owner, types.ModuleType) else definer.__qualname__.replace("<locals>.", "")
    part = _Part(f"{_file_of(definer)}: {'.'.join(filter(None, (title, name)))}", _file_of(definer))
    if isinstance(owner, types.FunctionType):
        code = part.code(owner.__code__, sys.modules.get(owner.__globals__.get("__name__", "")))
        return part.holding(code, part.form([owner.__defaults__, owner.__kwdefaults__, *_closure(owner)]))
    if not name:
        fields = {key: _field_form(field) for key, field in getattr(owner, "__pydantic_fields__", {}).items()}
        checks = _fields(getattr(owner, "__pydantic_decorators__", None)).values()
        part.names.update(key for check in checks for key in check)
        members = list(owner) if issubclass(owner, enum.Enum) else []
        return part.holding(part.form([owner.__bases__, fields, members, *_defaults(owner)]))
    form = part.form(_fields(owner)[name] if definer is not owner else vars(owner)[name])
    return part.holding(form, *(_made_by(part, owner, name) if part.opaque and not title else ()))


def _field_form(field: Any) -> list[Any]:
    rules = re.sub(r" at 0x\w+", "", str([field.metadata, field.validation_alias, field.serialization_alias]))
    return [str(field.annotation), field.default, field.default_factory, field.exclude, rules]


def _defaults(kind: type) -> list[Any]:
    """Returns what a dataclass, a named tuple or a pydantic model keeps of its fields outside its own attributes."""
    fields = {**getattr(kind, "__dataclass_fields__", {}), **getattr(kind, "__private_attributes__", {})}
    defaults = {name: [field.default, field.default_factory] for name, field in fields.items()}
    return [defaults, *(getattr(kind, name, None) for name in ("_fields", "_field_defaults", "model_config"))]


_parts: dict[tuple[int, str], tuple[Any, _Part]] = {}
_reaches: dict[tuple[int, ...], tuple[Any, Reach]] = {}


def _part(owner: Any, name: str) -> _Part:
    """Returns the part as it was when first seen, since the agent's runs change its caches and counters."""
    if (id(owner), name) not in _parts:
        _parts[id(owner), name] = owner, _described(owner, name)
    return _parts[id(owner), name][1]


def _members(owner: Any, names: set[str]) -> Iterator[tuple[Any, str]]:
    """Yields the members that the code names, and those that Python or a framework may call without naming them."""
    if isinstance(owner, types.ModuleType):
        yield from ((owner, name) for name in names & vars(owner).keys() if not name.startswith("__"))
        return
    kind = owner if isinstance(owner, type) else type(owner)
    framed = any(not _file_of(base) and not base.__module__.startswith(_PLAIN_BASES) for base in kind.__mro__)
    for holder in [base for base in kind.__mro__ if _file_of(base)] if kind is owner else [owner]:
        for name, value in (dict(vars(holder)) if kind is owner else _fields(holder)).items():
            is_method = isinstance(value, types.FunctionType) and bool(_file_of(value))
            unnamed = (framed or name.startswith("__")) if is_method else kind is not owner and framed
            whole = kind is not owner and bool(names & _WHOLE_OBJECT)
            if (name in names and not name.startswith("__")) or whole or (unnamed and name != "description"):
                yield holder, name


def reach_of(*values: Any) -> Reach:
    """Follows these functions, tools or runnables through the project."""
    if len(_parts) + 50 * len(_reaches) > _MAX_REMEMBERED:
        _parts.clear()
        _reaches.clear()
    if (key := tuple(map(id, values))) not in _reaches:
        _reaches[key] = values, _followed(values)
    return _reaches[key][1]


def _followed(values: tuple[Any, ...]) -> Reach:
    root = _Part("its set-up")
    reach = Reach({}, set(), set(), {}, [])
    due = [root.holding(root.form(values))]
    seen: set[tuple[int, str]] = set()
    owners: dict[int, Any] = {}
    while due:
        links = [link for part in due for link in part.links]
        for part in due:
            reach.digests[part.label] = sorted({*reach.digests.get(part.label, ()), part.digest})
            reach.files.add(part.file)
            reach.names |= part.names
            reach.texts |= dict.fromkeys(sorted(part.texts))
            reach.graphs += part.graphs
            owners |= {id(owner): owner for owner in part.owners}
        names = reach.names | reach.texts.keys() if "getattr" in reach.names else reach.names
        links += [member for owner in owners.values() for member in _members(owner, names)]
        new = {(id(owner), name): (owner, name) for owner, name in links if (id(owner), name) not in seen}
        seen |= new.keys()
        due = [_part(*link) for link in new.values()]
    return reach
