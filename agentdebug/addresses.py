"""Database addresses, in the forms that people paste."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

from agentdebug.errors import BadInput

_URL = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]*)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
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
    path: Path

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class PostgresAddress:
    options: tuple[tuple[str, str], ...] = field(repr=False)
    schema: str | None = None

    def __str__(self) -> str:
        options = dict(self.options)
        port = f":{options['port']}" if "port" in options else ""
        return f"postgresql://{options.get('host', '')}{port}/{options.get('dbname', '')}"

    def without_password(self, text: str) -> str:
        password = dict(self.options).get("password")
        return re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text) if password else text


Address = SqliteAddress | PostgresAddress


def identity(address: Address) -> str:
    """Tells one database from another, whatever the credentials."""
    schema = address.schema if isinstance(address, PostgresAddress) else ""
    return hashlib.sha256(f"{address}\n{schema or ''}".encode()).hexdigest()[:32]


def looks_like_server(text: str) -> bool:
    return bool(_URL.fullmatch(text.strip()) or _DSN.search(text))


def parse_address(text: str, base: Path, schema: str | None = None) -> Address:
    """Relative paths start at `base`. Errors never repeat the text, which may hold a password."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if not text:
        raise BadInput("The database address is empty.")
    if url := _URL.fullmatch(text):
        scheme, rest = url[1].lower(), url[2]
        if scheme in ("postgres", "postgresql"):
            return _from_url(rest, schema)
        if scheme not in ("sqlite", "file"):
            raise BadInput(f"{scheme}:// is not a kind of database that agentdebug reads. Use SQLite or PostgreSQL.")
        path = rest.partition("?")[0]
        text = unquote(path.removeprefix("/") if scheme == "sqlite" else path)
    elif _DSN.search(text) and not (base / text[:255]).is_file():
        return _from_conninfo(text, schema)
    elif re.search(r":.*@", text) and not (base / text[:255]).is_file():
        raise BadInput("The database address is not a file or a URL. A URL starts with postgresql://.")
    if text == ":memory:":
        raise BadInput("An in-memory SQLite database cannot be read from another process.")
    return SqliteAddress((base / Path(text).expanduser()).resolve())


def _from_url(rest: str, schema: str | None) -> PostgresAddress:
    # People paste passwords with @, / or # unescaped. The host starts after the last @.
    if login := re.fullmatch(r"([^:/?@]*):(.*)@([^@?=]*(?:\?.*)?)", rest, re.DOTALL):
        user, password, place = login.groups()
        if not re.match(r"\d+/[^@]*\?", password):  # that would be host:port/db?user=a@b
            rest = f"{user}:{quote(unquote(password), safe='')}@{place}"
    location, _, query = rest.partition("?")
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
