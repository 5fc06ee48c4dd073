"""Reads agentdebug.toml, and keeps the sources that it or the command line names."""

import difflib
import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import Struct

from agentdebug.config.alerts import AlertsConfig
from agentdebug.config.buckets import BucketConfig
from agentdebug.config.masking import MaskingConfig
from agentdebug.config.policy import PolicyConfig
from agentdebug.config.prices import PriceConfig
from agentdebug.config.sign_on import SignOnConfig
from agentdebug.config.variables import expand
from agentdebug.config.why import WhyConfig
from agentdebug.core import home
from agentdebug.core.addresses import Address, Location, locate, parse_address, speaks_sql
from agentdebug.core.errors import BadInput, NotFound
from agentdebug.core.files import read_text

SANDBOX_SOURCE = "sandbox"
_SOURCE_NAME = re.compile(r"\w[\w.-]{0,63}")


Positive = Annotated[int, msgspec.Meta(gt=0)]


class RunConfig(Struct, kw_only=True):
    """What the agent's code is given when agentdebug runs it, in the sandbox or in production."""

    env: dict[str, str | int | float] = {}
    context: dict[str, Any] | None = None
    configurable: dict[str, Any] = {}


class LiveConfig(Struct):
    """The table [sources.NAME.sandbox.live]: a model endpoint that forks may call, through the worker."""

    url: str = ""
    api_key: str = ""
    max_calls: Positive = 20  # for each fork


class SandboxConfig(RunConfig):
    """The table [sources.NAME.sandbox]: the settings and limits of the agent's code in the sandbox."""

    allow_weak: bool = False
    seconds: Positive = 300
    max_steps: Positive = 200
    memory_mb: Positive = 4096
    output_mb: Positive = 512
    keep_days: Positive = 14
    live: LiveConfig = msgspec.field(default_factory=LiveConfig)


class ProductionConfig(RunConfig):
    """The table [sources.NAME.production]: the settings of the agent's code when it runs for real."""

    env_file: str | None = None
    store: str | None = None
    serializer: str | None = None


class SourceConfig(Struct, kw_only=True):
    """The table [sources.NAME], or a source that was named on the command line."""

    url: str
    schema: str | None = None
    api_key: str | None = None  # for a source that is read over HTTP or gRPC
    headers: dict[str, str] = {}
    project: str | None = None
    graph: str | None = None
    python: str | None = None
    ledger: str | None = None
    ledger_query: str | None = None
    memory_url: str | None = None  # LangGraph's Store, if it is not beside the checkpoints
    max_readers: Positive = 8  # processes that read its threads in the background at one time
    allow_writes: bool = False
    write_url: str | None = None
    invariants: list[str] = []
    show_metadata: list[str] = []  # the thread list has a column for each
    why: WhyConfig = msgspec.field(default_factory=WhyConfig)
    sandbox: SandboxConfig = msgspec.field(default_factory=SandboxConfig)
    production: ProductionConfig = msgspec.field(default_factory=ProductionConfig)
    policy: PolicyConfig | None = None  # in place of the top-level one
    # Set by whoever loads it.
    name: str = "default"
    folder: str = "."
    literal: bool = False  # from the command line, where the shell has done all expanding

    def expand(self, value: Any) -> Any:
        """Returns the value with each `${NAME}` filled in, unless the source came from the command line."""
        return value if self.literal else expand(value, f"Source {self.name!r}")

    def path(self, text: str) -> Path:
        """Returns a configured path as an absolute one.

        Links are not resolved, because a virtualenv's interpreter is a link that must stay one.
        """
        return Path(os.path.abspath(Path(self.folder) / Path(self.expand(text)).expanduser()))

    def location(self, *, write: bool = False) -> Location:
        """Returns the address of a source of any kind. With `write`, `write_url` is used if it is set."""
        url = (self.write_url if write else None) or self.url
        return locate(self.expand(url), Path(self.folder), self.expand(self.schema))

    def address(self, *, write: bool = False) -> Address:
        """Returns the address of a source that is a SQL database. Raises for a URL of any other kind."""
        url = (self.write_url if write else None) or self.url
        return parse_address(self.expand(url), Path(self.folder), self.expand(self.schema))

    @property
    def may_have_ledger(self) -> bool:
        """Returns whether there is a SQL database in which to look for a ledger."""
        return self.ledger not in (None, self.url) or speaks_sql(self.location())

    def ledger_address(self, *, write: bool = False) -> Address:
        if self.ledger is None or self.ledger == self.url:
            return self.address(write=write)
        return parse_address(self.expand(self.ledger), Path(self.folder))


class Config(Struct):
    """The whole of agentdebug.toml."""

    sources: dict[str, SourceConfig] = {}
    masking: MaskingConfig = msgspec.field(default_factory=MaskingConfig)
    policy: PolicyConfig = msgspec.field(default_factory=PolicyConfig)
    alerts: AlertsConfig = msgspec.field(default_factory=AlertsConfig)
    sign_on: SignOnConfig | None = None
    buckets: dict[str, BucketConfig] = {}
    prices: dict[str, PriceConfig] = {}


_INTERNAL_KEYS = {"name", "folder", "literal"}
_given: dict[str, SourceConfig] | None = None


def config_path() -> Path | None:
    """Returns the file that AGENTDEBUG_CONFIG names, or else agentdebug.toml in the working directory, or None."""
    if named := os.environ.get("AGENTDEBUG_CONFIG"):
        return Path(named).expanduser().absolute()
    return Path.cwd() / "agentdebug.toml" if Path("agentdebug.toml").is_file() else None


@cache
def config() -> Config:
    """Returns the config file, or the defaults if there is none. It is loaded once, as masking asks with every text."""
    return _load(config_path())


def sources() -> dict[str, SourceConfig]:
    """Returns the sources of this process by name: those given to `use_sources`, or else all that are known."""
    return {**config().sources, **_published()} if _given is None else _given


def source(name: str) -> SourceConfig:
    known = sources()
    if name not in known:
        raise NotFound(f"There is no source named {name!r}. Known sources: {', '.join(known) or 'none'}.")
    return known[name]


def use_sources(given: dict[str, SourceConfig] | None) -> None:
    """Makes these the only sources of this process. None goes back to the configured and published ones."""
    global _given
    _given = given


def publish(given: dict[str, SourceConfig]) -> None:
    """Saves sources that were named on a command line, for the workers that share the data directory."""
    home.write_private("sources.json", msgspec.json.encode(given))


def _published() -> dict[str, SourceConfig]:
    file = home.directory() / "sources.json"
    return msgspec.json.decode(file.read_bytes(), type=dict[str, SourceConfig]) if file.exists() else {}


def _load(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
    try:
        loaded: Config = _convert(document, Config, "")
    except BadInput as problem:
        raise BadInput(f"{path}: {problem}") from None
    for name, entry in loaded.sources.items():
        if name == SANDBOX_SOURCE or not _SOURCE_NAME.fullmatch(name):
            raise BadInput(
                f"{path}: {name!r} cannot name a source. Use letters, digits and dashes. 'sandbox' is reserved."
            )
        entry.name, entry.folder = name, str(path.parent)
    for pattern in loaded.masking.patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise BadInput(f"{path}: masking pattern {pattern!r} is not a regular expression: {error}.") from None
    return loaded


def _convert(table: Any, shape: type[Any], place: str) -> Any:
    """Converts a TOML table to its struct. Inner tables are checked first, so that an error can name its table."""
    where = f"[{place}]" if place else "the top level"
    if not isinstance(table, dict):
        raise BadInput(f"{place} must be a table, written {where}.")
    fields = {field.name: field.type for field in msgspec.structs.fields(shape) if field.name not in _INTERNAL_KEYS}
    for key, value in table.items():
        if key not in fields:
            close = difflib.get_close_matches(key, fields, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its keys are: {', '.join(fields)}."
            if shape is PriceConfig and isinstance(value, dict):
                hint = 'A name that has a dot needs quotes, as in [prices."gpt-4.1"].'
            raise BadInput(f"unknown key {key!r} in {where}. {hint}")
        kinds, inner = (fields[key], *get_args(fields[key])), f"{place}.{key}".lstrip(".")
        for kind in (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Struct)):
            if get_origin(fields[key]) is dict:
                for name, entry in value.items() if isinstance(value, dict) else ():
                    _convert(entry, kind, f"{inner}.{name}")
            elif get_origin(fields[key]) is list:
                for entry in value if isinstance(value, list) else ():
                    _convert(entry, kind, inner)
            else:
                _convert(value, kind, inner)
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        raise BadInput(f"in {where}: {str(error).replace('`$.', '`')}.") from None
