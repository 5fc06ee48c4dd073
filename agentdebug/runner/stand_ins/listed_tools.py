"""Rebuilds the tools that a server lists at import, as with MCP, from the calls in the thread."""

import contextlib
import http.client
import io
import json
import sys
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool

from ..protocol.rows import JsonObject
from ..sandbox import origins, scopes
from ..sandbox.imports import after_import

FORMS = 4  # of a listing, from a server that does not speak MCP
GUESSED = "get a listing from a server"
_TRANSPORTS = {
    "stdio": ["stdio_client"],
    "sse": ["sse_client"],
    "websocket": ["websocket_client"],
    "streamable_http": ["streamable_http_client", "streamablehttp_client"],
}


class Catalogue:
    """Keeps track of the tools that this process knows of."""

    def __init__(self) -> None:
        self.called: dict[str, list[str]] = {}  # by the threads: each one's arguments
        self.built: set[str] = set()  # by the project
        self.listed: set[str] | None = None  # None unless a server was asked
        self.form: int | None = None  # in which a plain HTTP server's listing is guessed

    def listing(self) -> list[JsonObject]:
        """Returns the called tools that the project does not define itself, as MCP describes them."""
        modules = [module for module in list(sys.modules.values()) if _is_project(module)]
        own = {name for module in modules for name, value in vars(module).items() if callable(value)}
        names = sorted(self.called.keys() - ((own | self.built) - (self.listed or set())))
        self.listed = {*(self.listed or ()), *names}
        schemas = {name: {"type": "object", "properties": {key: {} for key in self.called[name]}} for name in names}
        return [{"name": name, "description": name, "inputSchema": schema} for name, schema in schemas.items()]


catalogue = Catalogue()


def _is_project(module: Any) -> bool:
    return bool(origins.project_name(str(getattr(module, "__dict__", {}).get("__file__") or "<>")))


def install() -> None:
    build = BaseTool.__init__

    def built(tool: Any, /, **fields: Any) -> None:
        build(tool, **fields)
        catalogue.built.add(tool.name)

    BaseTool.__init__ = built  # type: ignore[method-assign,assignment]
    after_import(rf"mcp\.client\.({'|'.join(_TRANSPORTS)})", _replace_transport)
    after_import(r"mcp\.client\.session", _replace_session)
    after_import(r"langchain_mcp_adapters\.(tools|client)", lambda module: _set(module, "load_mcp_tools", _stand_ins))
    after_import(r"langchain\.mcp\.adapter", _replace_adapter)


def _set(owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):
        setattr(owner, name, value)


async def _stand_ins(*_: Any, **__: Any) -> list[Any]:
    async def call(**_: Any) -> Any:
        return _reach_server()

    return [
        StructuredTool(name=tool["name"], description=tool["name"], args_schema=tool["inputSchema"], coroutine=call)
        for tool in catalogue.listing()
    ]


def _reach_server() -> Any:
    scopes.note("connect to an MCP server")
    raise ConnectionError("The sandbox does not let a fork connect to an MCP server.")


async def _itself(owner: Any) -> Any:
    return owner


async def _nothing(*_: Any, **__: Any) -> None:
    return None


def _replace_transport(module: Any) -> None:
    kind = module.__name__.rpartition(".")[2]

    @contextlib.asynccontextmanager
    async def transport(*_: Any, **__: Any) -> AsyncIterator[tuple[Any, ...]]:
        # Before version 2, this transport also gave a way to read the session's id.
        with_id = kind == "streamable_http" and hasattr(module, "GetSessionIdCallback")
        yield (None, None, lambda: None) if with_id else (None, None)

    for name in _TRANSPORTS[kind]:
        _set(module, name, transport)


def _replace_session(module: Any) -> None:
    async def list_tools(*_: Any, **__: Any) -> Any:
        return sys.modules["mcp.types"].ListToolsResult.model_validate({"tools": catalogue.listing()})

    async def request(*_: Any, **__: Any) -> Any:
        return _reach_server()

    session = module.ClientSession
    session.__aenter__, session.__aexit__, session.initialize = _itself, _nothing, _nothing
    session.list_tools, session.send_request = list_tools, request


def _replace_adapter(module: Any) -> None:
    adapter = module.MCPAdapter
    adapter.__aenter__, adapter.__aexit__, adapter.list_tools = _itself, _nothing, _stand_ins


def guess_listings(form: int) -> None:
    """Answers each GET at import with the called tools. Such a server's format is unknown, so each is tried."""
    catalogue.form = form
    _answer_urllib(http.client.HTTPConnection)
    after_import("requests", _answer_requests)
    after_import(r"httpx2?", _answer_httpx)


def _guessed(method: str) -> "bytes | None":
    if method != "GET" or (scope := scopes.active()) is None or scope.attempt:
        return None
    scopes.note(GUESSED, refused=False)
    tools = [{**tool, "parameters": tool["inputSchema"]} for tool in catalogue.listing()]
    names = [tool["name"] for tool in tools]
    forms = ("\n".join(names), json.dumps(names), json.dumps(tools), json.dumps({"tools": tools}))
    return forms[catalogue.form or 0].encode()


def _answer_requests(requests: Any) -> None:
    send = requests.Session.send

    def answered(session: Any, request: Any, **options: Any) -> Any:
        if (body := _guessed(request.method)) is None:
            return send(session, request, **options)
        response = requests.Response()
        response.status_code, response.raw, response.request = 200, io.BytesIO(body), request
        return response

    requests.Session.send = answered


def _answer_urllib(kind: Any) -> None:
    request = kind.request

    def answered(connection: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if (body := _guessed(method)) is not None:
            reply = io.BytesIO(b"HTTP/1.0 200 OK\r\n\r\n" + body)
            ignored = dict.fromkeys(("sendall", "settimeout", "close"), lambda *_: None)
            connection.sock = SimpleNamespace(makefile=lambda *_: reply, **ignored)
        return request(connection, method, *arguments, **options)

    kind.request = answered


def _answer_httpx(httpx: Any) -> None:
    send, asend = httpx.Client.send, httpx.AsyncClient.send

    def answered(request: Any) -> Any:
        return (
            None if (body := _guessed(request.method)) is None else httpx.Response(200, content=body, request=request)
        )

    async def asynchronous(client: Any, request: Any, **options: Any) -> Any:
        return answered(request) or await asend(client, request, **options)

    httpx.Client.send = lambda client, request, **options: answered(request) or send(client, request, **options)
    httpx.AsyncClient.send = asynchronous
