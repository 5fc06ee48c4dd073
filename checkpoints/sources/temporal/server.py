"""Reads a live Temporal server. A thread is a workflow id, with its runs."""

import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any
from urllib.parse import unquote

from agentdebug.core.addresses import ServerAddress
from agentdebug.core.errors import BadInput, Unavailable
from agentdebug.core.extras import require_extra
from agentdebug.core.http import remote
from checkpoints.history.remarks import Remark
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Layout
from checkpoints.sources.base.event_logs import (
    MALFORMED,
    Chronicle,
    Chronicles,
    EventLogAdapter,
    build_chronicle,
    cached_chronicle,
    unreadable_chronicle,
    utc_time,
)
from checkpoints.sources.base.protocols import Probe
from checkpoints.sources.temporal import runs
from checkpoints.sources.temporal.clients import Answer, Client, GrpcClient, HttpClient, Tls
from checkpoints.sources.temporal.events import WorkflowRun, events_in, is_named
from checkpoints.sources.temporal.exports import CAPABILITIES

RUNS_SHOWN = 20  # of one workflow id
LEDGER_RUNS = 200  # whose activities the ledger lists
WATCHED_RUNS = 500  # open ones whose progress the list of threads follows
_RUNS_A_PAGE = 1_000
_EMPTY_PAGES = 100
_SECONDS_A_RECHECK = 0.5  # for each open run in the ledger, which bounds the requests that it makes
_BYTES_AN_EVENT = 1_000
_TLS_OPTIONS = ("tls_ca", "tls_cert", "tls_key")
_API_PATH = re.compile(r"(.*?)/?api/v1/namespaces/([^/]+)(?:/workflows)?")


class Workflows(Chronicles):
    """The catalogue of the workflows in one namespace of a server."""

    layout: Layout = "temporal"
    after_failure = runs.AFTER_FAILURE

    def __init__(self, decoder: Decoder, client: Client, shown: str) -> None:
        super().__init__(decoder)
        self.client, self._shown = client, shown
        self._listed: dict[str, list[Answer]] = {}

    def _paged(self, ask: Callable[[str], Answer | None], items: Callable[[Answer], Any]) -> Iterator[Answer]:
        """Yields the items of every page, and raises if the pages never end. An empty page need not be the last."""
        token, idle = "", 0
        tokens: set[str] = set()
        seen: set[str] = set()
        while (answer := ask(token)) is not None:
            page = items(answer) or []
            news = {str(item.get("eventId") or item["execution"]) for item in page} - seen
            seen |= news
            idle = 0 if news else idle + 1
            yield from page
            if not (token := answer.get("nextPageToken") or ""):
                return
            if token in tokens or idle > _EMPTY_PAGES:
                raise Unavailable(f"{self._shown} keeps sending pages with nothing new, so its answer would never end.")
            tokens.add(token)

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except MALFORMED:
            raise Unavailable(f"{self._shown} does not answer like a Temporal server.") from None

    def _runs(self, query: str = "", limit: int | None = None) -> dict[str, list[Answer]]:
        """Returns the runs that match, by workflow id. Open runs come first, and the others by when they closed."""
        size = min(limit or _RUNS_A_PAGE, _RUNS_A_PAGE)
        found: dict[str, dict[str, Answer]] = {}
        with self._understood():
            pages = self._paged(lambda token: self.client.runs(query, size, token), lambda a: a.get("executions"))
            for run in islice(pages, limit):
                found.setdefault(str(run["execution"]["workflowId"]), {})[str(run["execution"]["runId"])] = run
        return {workflow_id: list(by_id.values()) for workflow_id, by_id in found.items()}

    def _runs_of(self, workflow_id: str) -> list[Answer]:
        if workflow_id not in self._listed:
            # The server's queries do not find these characters, however they are escaped.
            plain = re.split(r'["\\\0-\x1f]', workflow_id)[0]
            if not _is_possible(workflow_id):
                found = {}
            elif plain == workflow_id:
                found = self._runs(f'WorkflowId = "{plain}"', RUNS_SHOWN + 1)
            else:
                found = self._runs(plain and f'WorkflowId STARTS_WITH "{plain}"')
            self._listed[workflow_id] = found.get(workflow_id, [])
        return self._listed[workflow_id]

    def ping(self) -> None:
        self._runs(limit=1)

    def stamps(self) -> dict[str, str]:
        return {workflow_id: _stamp(found) for workflow_id, found in self._runs().items()}

    def stamp(self, thread_id: str) -> str:
        return _stamp(self._runs_of(thread_id))

    def ledger_stamps(self) -> dict[str, str]:
        listed = self._runs(limit=LEDGER_RUNS)
        still_open = {workflow_id for workflow_id, found in listed.items() if any(map(_is_open, found))}
        period = time.time() // (_SECONDS_A_RECHECK * 2 ** max(2, len(still_open).bit_length()))
        return {id_: f"{_stamp(found)} {period if id_ in still_open else ''}" for id_, found in listed.items()}

    def probes(self) -> list[Probe]:
        return [Probe("newest runs", 0.02, self._newest), Probe("open runs", 0.02, self._progressed)]

    def _newest(self, mark: Any) -> tuple[set[str], Any]:
        closed = self._runs('ExecutionStatus != "Running"', 100)
        return _moved({workflow_id: _stamp(found) for workflow_id, found in closed.items()}, mark)

    def _progressed(self, mark: Any) -> tuple[set[str], Any]:
        """Finds the open runs that have moved. The list does not show that, so each one is asked."""
        still_open = self._runs('ExecutionStatus = "Running"', WATCHED_RUNS)
        return _moved({workflow_id: self._describe(workflow_id)[1] for workflow_id in still_open}, mark)

    def _describe(self, workflow_id: str) -> tuple[Answer | None, str]:
        """Returns a workflow's description, and a stamp that changes with each event and each attempt."""
        askable = _is_possible(workflow_id) and not self.client.cannot_ask_for(workflow_id)
        if not askable or (description := self.client.describe(workflow_id)) is None:
            return None, ""
        with self._understood():
            info = description["workflowExecutionInfo"]
            attempts = [activity.get("attempt") for activity in description.get("pendingActivities") or ()]
            return description, repr((info["execution"]["runId"], info.get("historyLength"), attempts))

    def tell(self, thread_id: str) -> Chronicle:
        listed = self._runs_of(thread_id)
        if listed and (reason := self.client.cannot_ask_for(thread_id)):
            with self._understood():
                return unreadable_chronicle(thread_id, reason, utc_time(listed[0]["startTime"]))
        description, progress = self._describe(thread_id)
        stamp = f"{_stamp(listed)} {progress}"
        return cached_chronicle((self._shown, thread_id), stamp, lambda: self._read(thread_id, listed, description))

    def _read(self, thread_id: str, listed: list[Answer], description: Answer | None) -> tuple[Chronicle, int]:
        # The list lags behind, so it may lack the current run.
        current = [description["workflowExecutionInfo"]] if description else []
        known = {run["execution"]["runId"]: run for run in [*current, *listed, *current]}
        histories = {run_id: self._history(thread_id, known[run_id]) for run_id in islice(known, RUNS_SHOWN)}
        if not any(histories.values()):
            return Chronicle(thread_id), _BYTES_AN_EVENT

        def tell(chronicle: Chronicle) -> None:
            described = {run["execution"]["runId"]: description for run in current}
            runs.tell(
                chronicle,
                [WorkflowRun(events_in(found), described.get(id_)) for id_, found in histories.items() if found],
            )
            if len(known) > RUNS_SHOWN:
                message = f"Only the newest {RUNS_SHOWN} runs of this workflow are shown."
                chronicle.remark(
                    Remark("missing-ancestors", chronicle.head.id, message, "Export the others to see them.")
                )

        return build_chronicle(thread_id, tell, datetime.fromtimestamp(0, UTC)), _BYTES_AN_EVENT * sum(
            map(len, histories.values())
        )

    def _history(self, workflow_id: str, run: Answer) -> list[Answer]:
        with self._understood():
            run_id, at_least = run["execution"]["runId"], int(run.get("historyLength", 0))
            events = list(
                self._paged(
                    lambda token: self.client.history(workflow_id, run_id, token),
                    lambda answer: (answer.get("history") or {}).get("events"),
                )
            )
            ids = {int(event["eventId"]) for event in events}
        if ids and len(ids) < max(*ids, at_least):
            raise Unavailable(f"{self._shown} left events out of the history of {workflow_id!r}.")
        return events


def _is_possible(workflow_id: str) -> bool:
    """Returns whether a workflow could have this id.

    For any other, the server would call the request malformed, and not say that there is no such workflow.
    """
    return 0 < len(workflow_id.encode(errors="replace")) <= 1000 and not re.search("[\0\ud800-\udfff]", workflow_id)


def _is_open(run: Answer) -> bool:
    return is_named(run.get("status"), "RUNNING")


def _stamp(listed: list[Answer]) -> str:
    return repr(sorted((run["execution"]["runId"], str(run.get("status"))) for run in listed[:RUNS_SHOWN]))


def _moved(stamps: dict[str, str], mark: Any) -> tuple[set[str], Any]:
    digests = {id_: zlib.crc32(f"{id_} {stamp}".encode(errors="replace")) for id_, stamp in stamps.items()}
    known = set(digests.values() if mark is None else mark)
    return {id_ for id_, digest in digests.items() if digest not in known}, sorted(digests.values())


class TemporalServer(EventLogAdapter):
    title = "Temporal"
    capabilities = replace(CAPABILITIES, repair=None)
    schemes = ("temporal", "temporals", "temporal+http", "temporal+https")

    @classmethod
    def serves(cls, address: ServerAddress) -> bool:
        return super().serves(address) or (
            address.scheme in ("http", "https") and bool(_API_PATH.fullmatch(address.path))
        )

    @contextmanager
    def open(self, decoder: Decoder, deadline: float) -> Iterator[Workflows]:
        address = self.server
        key = (self.config.expand(self.config.api_key) or address.password).strip()
        if not (key.isascii() and key.isprintable()):
            raise BadInput(f"The key for {address} has a character that cannot be sent. Check api_key.")
        if {name for name, _ in address.options} - set(_TLS_OPTIONS if address.scheme == "temporals" else ()):
            raise BadInput(f"{address} has an unknown option. Only temporals:// takes any: {', '.join(_TLS_OPTIONS)}.")
        api = _API_PATH.fullmatch(address.path)
        prefix, _, namespace = (api[1], "", api[2]) if api else address.path.rpartition("/")
        namespace, protocol = unquote(namespace) or "default", address.scheme.removeprefix("temporal+")
        if protocol in ("http", "https"):
            headers = self.config.expand(self.config.headers)
            headers |= {"Authorization": f"Bearer {key}"} if key else {}
            with remote(f"{protocol}://{address.hosts}/{prefix}".rstrip("/"), headers, deadline) as server:
                yield Workflows(decoder, HttpClient(server, namespace), str(address))
            return
        require_extra("temporal", "Reading Temporal over gRPC")
        host = address.hosts if re.search(r":\d+$", address.hosts) else f"{address.hosts}:7233"
        tls = Tls(*map(self._pem, _TLS_OPTIONS)) if protocol == "temporals" else None
        client = GrpcClient(str(address), host, namespace, tls=tls, key=key, deadline=deadline)
        yield Workflows(decoder, client, str(address))

    def _pem(self, option: str) -> bytes | None:
        name = dict(self.server.options).get(option)
        try:
            return self.config.path(name).read_bytes() if name else None
        except OSError as error:
            raise BadInput(
                f"The file that {option} names for {self.server} cannot be read: {error.strerror}."
            ) from None
