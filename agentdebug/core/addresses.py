"""Parses the addresses of databases and other sources, in the forms that people paste."""

import hashlib
import re
import sqlite3
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

from agentdebug.core.errors import BadInput

_URL = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]*)(\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = r"(?:[\w.%-]+|\[[\w:.%]+\])(?::\d{1,5})?"
_DSN = re.compile(r"(?:^|\s)(?:host|hostaddr|dbname|user|service|port|password)\s*=")
_SEARCH_PATH = re.compile(r"(?:-c\s*|--)search_path=(\S+)")
# Options of other drivers and ORMs, which libpq would refuse.
_FOREIGN_OPTIONS = {
    "async_fallback",
    "connection_limit",
    "pgbouncer",
    "pool_timeout",
    "prepare_threshold",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "supa",
}
# Options that say which data on a server is meant.
_NAMING_OPTIONS = ("db", "checkpoint_collection", "writes_collection", "checkpoint_prefix", "checkpoint_write_prefix")
_SQL_SCHEMES = ("postgres", "postgresql", "sqlite", "file")
_SSL_MODES = {
    "true": "require",
    "1": "require",
    "on": "require",
    "false": "disable",
    "0": "disable",
    "off": "disable",
}


@dataclass(frozen=True)
class SqliteAddress:
    """The absolute path of a file or a folder."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class PostgresAddress:
    """A PostgreSQL database, as libpq's options and a schema. As text, it shows no credentials."""

    options: tuple[tuple[str, str], ...] = field(repr=False)
    schema: str | None = None

    def __str__(self) -> str:
        options = dict(self.options)
        port = f":{options['port']}" if "port" in options else ""
        return f"postgresql://{options.get('host', '')}{port}/{options.get('dbname', '')}"

    def without_password(self, text: str) -> str:
        return without(text, dict(self.options).get("password"))


@dataclass(frozen=True)
class ServerAddress:
    """The address of a server that speaks no SQL, such as MongoDB. Its adapter knows what the parts mean."""

    scheme: str  # whole, as in mongodb+srv
    hosts: str
    path: str = ""  # as it was written, without its outer slashes
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.hosts}/{self.path}".removesuffix("/")

    def url(self, *, leaving_out: Collection[str] = ()) -> str:
        """Returns the URL for a driver. It holds the credentials, so never show it."""
        login = quote(self.user, safe="") + (f":{quote(self.password, safe='')}" if self.password else "")
        query = urlencode([pair for pair in self.options if pair[0] not in leaving_out], safe=":,", quote_via=quote)
        return f"{self.scheme}://{login}{'@' * bool(login)}{self.hosts}/{self.path}{'?' * bool(query)}{query}"

    def without_password(self, text: str) -> str:
        secrets = [value for key, value in self.options if re.search("password|key|token|secret", key, re.IGNORECASE)]
        return without(text, self.password, quote(self.password, safe=""), *secrets)


Address = SqliteAddress | PostgresAddress
PathAddress = SqliteAddress  # any file or folder, until an adapter has looked inside
Location = Address | ServerAddress


def without(text: str, *secrets: str | None) -> str:
    """Returns the text with each of the secrets replaced by asterisks."""
    for secret in filter(None, secrets):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def identity(address: Location) -> str:
    """Returns a digest that tells one database from another, whatever the credentials."""
    schema = address.schema if isinstance(address, PostgresAddress) else ""
    if isinstance(address, ServerAddress):
        schema = urlencode(sorted(pair for pair in address.options if pair[0] in _NAMING_OPTIONS))
    return hashlib.sha256(f"{address}\n{schema or ''}".encode()).hexdigest()[:32]


def speaks_sql(address: Location) -> bool:
    """Returns whether the address is of PostgreSQL or of a SQLite file.

    A file that is missing or empty counts, as it may become a database.
    """
    if not isinstance(address, PathAddress):
        return isinstance(address, PostgresAddress)
    if not address.path.is_file():
        return not address.path.is_dir()
    # SQLite looks: closing a descriptor of our own would drop the locks that its connections hold on the file.
    try:
        with closing(sqlite3.connect(f"file:{quote(str(address.path))}?immutable=1", uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorname != "SQLITE_NOTADB"
    return True


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def locate(text: str, base: Path, schema: str | None = None) -> Location:
    """Parses the address of a source of any kind. On a server without SQL, `schema` names the database."""
    url = _URL.fullmatch(_unquoted(text))
    if not url or url[1].lower() in _SQL_SCHEMES:
        return parse_address(text, base, schema)
    # In host:443/team@prod, what follows the @ must not be taken for the host and be sent the key.
    rest = url[3] if re.match(r"[^/@]*:\d+/", url[3]) else _with_escaped_password(url[3])
    place, _, query = rest.partition("?")
    authority, _, path = place.partition("/")
    login, _, hosts = authority.rpartition("@")
    user, _, password = login.partition(":")
    scheme = (url[1] + (url[2] or "")).lower()
    if "@" in path and not login and "http" not in scheme:
        raise BadInput(f"The {scheme}:// address has an @ after its host. In a password, write / as %2F.")
    if not re.fullmatch(rf"{_HOST}(,{_HOST})*", hosts):
        raise BadInput(f"The {scheme}:// address needs a host, as in {scheme}://localhost or {scheme}://host:port.")
    options = [*parse_qsl(query.replace("+", "%2B")), *([("db", schema)] if schema else [])]
    return ServerAddress(scheme, hosts, path.strip("/"), tuple(options), unquote(user), unquote(password))


def parse_address(text: str, base: Path, schema: str | None = None) -> Address:
    """Parses the address of a SQLite or PostgreSQL database.

    A relative path starts at `base`. Errors never repeat the text, which may hold a password.
    """
    text = _unquoted(text)
    if not text:
        raise BadInput("The database address is empty. Give the path of a file, or a URL.")
    if url := _URL.fullmatch(text):
        scheme, rest = url[1].lower(), url[3]
        if scheme in ("postgres", "postgresql"):
            return _from_url(rest, schema)
        if scheme not in ("sqlite", "file"):
            raise BadInput(f"{scheme}:// is not a kind of database that can be used here. Use SQLite or PostgreSQL.")
        path = rest.partition("?")[0]
        text = unquote(path.removeprefix("/") if scheme == "sqlite" else path)
    elif _DSN.search(text) and not (base / text[:255]).is_file():
        return _from_conninfo(text, schema)
    elif re.search(r":.*@", text) and not (base / text[:255]).is_file():
        raise BadInput("The database address is not a file or a URL. A URL starts with postgresql://.")
    if text == ":memory:":
        raise BadInput("An in-memory SQLite database cannot be read from another process. Have the agent use a file.")
    return SqliteAddress((base / Path(text).expanduser()).resolve())


def _with_escaped_password(rest: str) -> str:
    # People paste passwords with @, / or # unescaped. The host starts after the last @.
    if login := re.fullmatch(r"([^:/?@]*):(.*)@([^@?=]*(?:\?.*)?)", rest, re.DOTALL):
        user, password, place = login.groups()
        if not re.match(r"\d+/[^@]*\?", password):  # that would be host:port/db?user=a@b
            return f"{user}:{quote(unquote(password), safe='')}@{place}"
    return rest


@lru_cache(64)  # a page asks for its source's address many times
def _from_url(rest: str, schema: str | None) -> PostgresAddress:
    location, _, query = _with_escaped_password(rest).partition("?")
    options = {key: value for key, value in parse_qsl(query.replace("+", "%2B")) if key not in _FOREIGN_OPTIONS}
    if "ssl" in options:
        ssl = options.pop("ssl").lower()
        options.setdefault("sslmode", _SSL_MODES.get(ssl, ssl))
    for key in ("schema", "currentSchema", "search_path"):
        named = options.pop(key, None)
        schema = schema or named
    return _from_conninfo(f"postgresql://{location}?{urlencode(options, quote_via=quote)}", schema)


def _from_conninfo(conninfo: str, schema: str | None) -> PostgresAddress:
    try:
        options = {key: str(value) for key, value in conninfo_to_dict(conninfo).items()}
    except psycopg.ProgrammingError as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        detail = f"it has an unknown option, {unknown[1]}" if unknown else "check its quoting and option names"
        raise BadInput(f"The PostgreSQL address cannot be read: {detail}.") from None
    # PgBouncer refuses a search path at start-up, so tables are named with their schema instead.
    if found := _SEARCH_PATH.search(options.get("options", "").replace("+", " ")):
        schema = schema or found[1].split(",")[0].strip('"')
        options["options"] = _SEARCH_PATH.sub("", options["options"].replace("+", " ")).strip()
    return PostgresAddress(tuple(sorted(item for item in options.items() if item[1])), schema)
