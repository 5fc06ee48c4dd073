"""Two clients for a Temporal server, over HTTP and over gRPC. Both make the same calls, with the same JSON."""

import asyncio
import base64
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

from agentdebug.core.addresses import without
from agentdebug.core.errors import BadInput, Conflict, Problem, Unavailable
from agentdebug.core.http import TOO_MANY_REQUESTS, Refused, Remote, despite_throttling

T = TypeVar("T")
Answer = dict[str, Any]

_EVENTS_A_PAGE = 1_000
_CONNECT_SECONDS = 5
_CLOSED = "Temporal has no such run, or the run has ended. Nothing was changed."


class Client(Protocol):
    def runs(self, query: str, size: int, token: str) -> Answer: ...

    def describe(self, workflow_id: str) -> Answer | None:
        """Returns the description of a workflow's current run, or None if there is no such workflow."""

    def history(self, workflow_id: str, run_id: str, token: str) -> Answer | None:
        """Returns one page of a run's events, or None if the run is past its retention."""

    def cannot_ask_for(self, workflow_id: str) -> str | None:
        """Returns why this client cannot read a workflow that has this id, or None if it can."""

    def reset(self, request: Answer) -> None: ...

    def signal(self, request: Answer) -> None: ...


class HttpClient:
    def __init__(self, remote: Remote, namespace: str) -> None:
        self._remote, self._namespace = remote, namespace
        self._path = f"/api/v1/namespaces/{quote(namespace, safe='')}/workflows"

    def _get(self, path: str, **query: Any) -> Answer | None:
        given = {name: value for name, value in query.items() if value}
        try:
            answer = self._remote.json(self._path + path, None, noPayloadShorthand="", **given)
        except Refused as refusal:
            if refusal.code == 404:
                return None
            raise
        if type(answer) is not dict:
            raise Unavailable(f"{self._remote.base} does not answer like Temporal's HTTP API.")
        return answer

    def runs(self, query: str, size: int, token: str) -> Answer:
        answer = self._get("", query=query, pageSize=size, nextPageToken=token)
        if answer is None:
            raise BadInput(
                f"{self._remote.base} has no namespace {self._namespace!r}, or is not the port of Temporal's HTTP API."
            )
        return answer

    def describe(self, workflow_id: str) -> Answer | None:
        return self._get(f"/{quote(workflow_id, safe='')}")

    def history(self, workflow_id: str, run_id: str, token: str) -> Answer | None:
        query = {"execution.runId": run_id, "maximumPageSize": _EVENTS_A_PAGE, "nextPageToken": token}
        return self._get(f"/{quote(workflow_id, safe='')}/history", **query)

    def cannot_ask_for(self, workflow_id: str) -> str | None:
        if "/" in workflow_id or workflow_id in (".", ".."):
            return "Temporal's HTTP API cannot name a workflow with this id. Connect over gRPC, with temporal://."
        return None

    def reset(self, request: Answer) -> None:
        self._post("reset", request)

    def signal(self, request: Answer) -> None:
        self._post(f"signal/{quote(request['signalName'], safe='')}", request)

    def _post(self, action: str, request: Answer) -> None:
        path = f"{self._path}/{quote(request['workflowExecution']['workflowId'], safe='')}/{action}"
        try:
            self._remote.json(path, request, noPayloadShorthand="")
        except Refused as refusal:
            if refusal.code in (400, 404):
                raise Conflict(_CLOSED if refusal.code == 404 else str(refusal)) from None
            raise


class Tls(NamedTuple):
    """The certificates and the key for a connection, in PEM. Without a CA, the system's are trusted."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


_connections: dict[tuple[str, Tls | None, str], Any] = {}


class GrpcClient:
    """Calls a Temporal server over gRPC. It needs the extra `temporal`."""

    def __init__(self, shown: str, host: str, namespace: str, *, tls: Tls | None, key: str, deadline: float) -> None:
        from temporalio.api.workflowservice import v1

        self._requests = v1
        self._shown, self._namespace, self._key, self._deadline = shown, namespace, key, deadline
        self._target = (host, tls, key)

    def runs(self, query: str, size: int, token: str) -> Answer:
        request = self._requests.ListWorkflowExecutionsRequest(query=query, page_size=size)
        answer = self._call("list_workflow_executions", request, token)
        if answer is None:
            raise BadInput(f"{self._shown}: the server has no namespace {self._namespace!r}.")
        return answer

    def describe(self, workflow_id: str) -> Answer | None:
        request = self._requests.DescribeWorkflowExecutionRequest()
        request.execution.workflow_id = workflow_id
        return self._call("describe_workflow_execution", request)

    def history(self, workflow_id: str, run_id: str, token: str) -> Answer | None:
        request = self._requests.GetWorkflowExecutionHistoryRequest(maximum_page_size=_EVENTS_A_PAGE)
        request.execution.workflow_id, request.execution.run_id = workflow_id, run_id
        return self._call("get_workflow_execution_history", request, token)

    def cannot_ask_for(self, workflow_id: str) -> str | None:
        return None

    def reset(self, request: Answer) -> None:
        self._change("reset_workflow_execution", request, self._requests.ResetWorkflowExecutionRequest())

    def signal(self, request: Answer) -> None:
        self._change("signal_workflow_execution", request, self._requests.SignalWorkflowExecutionRequest())

    def _change(self, method: str, request: Answer, message: Any) -> None:
        from google.protobuf.json_format import ParseDict

        if self._call(method, ParseDict(request, message)) is None:
            raise Conflict(_CLOSED)

    def _call(self, method: str, request: Any, token: str = "") -> Answer | None:
        return despite_throttling(lambda: self._call_once(method, request, token))

    def _call_once(self, method: str, request: Any, token: str) -> Answer | None:
        from google.protobuf.json_format import MessageToDict
        from temporalio.service import RPCError, RPCStatusCode

        request.namespace = self._namespace
        if token:
            request.next_page_token = base64.b64decode(token)
        call = getattr(self._service(), method)
        try:
            response = self._wait(call(request, timeout=timedelta(seconds=self._deadline)), self._deadline + 1)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return None
            problem = self._problem(f"{error.status.name}: {error.message}")
            if method.startswith(("reset", "signal")) and error.status.name in (
                "INVALID_ARGUMENT",
                "FAILED_PRECONDITION",
            ):
                raise Conflict(f"Temporal refused the repair: {error.message[:200].rstrip('.')}.") from None
            throttled = error.status == RPCStatusCode.RESOURCE_EXHAUSTED
            raise (Refused(str(problem), TOO_MANY_REQUESTS) if throttled else problem) from None
        answer: Answer = MessageToDict(response)
        return answer

    def _service(self) -> Any:
        from temporalio.service import ConnectConfig, ServiceClient, TLSConfig

        if self._target not in _connections:
            host, tls, key = self._target
            secure = tls and TLSConfig(server_root_ca_cert=tls.ca, client_cert=tls.cert, client_private_key=tls.key)
            config = ConnectConfig(target_host=host, tls=secure or False, api_key=key or None, identity="agentdebug")
            try:
                client = self._wait(ServiceClient.connect(config), min(self._deadline, _CONNECT_SECONDS))
            except (RuntimeError, ValueError) as error:
                raise self._problem(str(error)) from None
            _connections[self._target] = client.workflow_service
        return _connections[self._target]

    def _wait(self, work: Coroutine[Any, Any, T], seconds: float) -> T:
        try:
            return asyncio.run(asyncio.wait_for(work, seconds))
        except TimeoutError:
            raise Unavailable(f"{self._shown} took more than {seconds:g} s to answer, and was given up on.") from None

    def _problem(self, text: str) -> Problem:
        """Returns the error to show for the driver's text, which is the only place where it names the cause."""
        plain = text.lower().replace("_", "").replace(" ", "")
        if "unauthenticated" in plain or "permissiondenied" in plain:
            return Unavailable(f"{self._shown} {'refuses the key' if self._key else 'needs a key. Set api_key'}.")
        if "deadlineexceeded" in plain or "timeoutexpired" in plain:
            return Unavailable(f"{self._shown} took more than {self._deadline:g} s to answer, and was given up on.")
        if "certificate" in plain:
            return Unavailable(f"{self._shown} cannot be read over TLS. Check tls_ca, tls_cert and tls_key.")
        if "connectionrefused" in plain or "tcpconnecterror" in plain:
            return Unavailable(f"{self._shown} cannot be read: it does not accept a connection.")
        return Unavailable(f"{self._shown} cannot be read: {without(text, self._key)[:200].rstrip('.')}.")
