"""Puts the debugger together: the whole page, or the one part that htmx asks for."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.module_loading import import_string
from django_htmx.http import HttpResponseClientRedirect

from agentdebug.access.places import Place
from agentdebug.access.reads import note_read
from agentdebug.access.roles import may, require, user_of
from agentdebug.core.errors import BadInput, NotFound, Problem
from agentdebug.core.lazy import cached_property
from agentdebug.masking import mask
from agentdebug.web.shortcuts import link, target_of
from checkpoints.doctor.case import WRITE_BYTES, Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.paths import parse_path
from checkpoints.history.queries.fingerprints import fingerprint
from checkpoints.history.queries.summaries import clipped, line, shortened
from checkpoints.history.reader import Reader
from checkpoints.history.states import State
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Extent, Ref
from checkpoints.history.subgraphs import Subgraphs, enclosing, node_path
from checkpoints.sources.base.protocols import Source
from checkpoints.sources.stores import Store
from checkpoints.threads import examination, marks, secrets
from checkpoints.threads.debugger import findings, graph, layout, tree, who_else
from checkpoints.threads.debugger.detail import Detail
from checkpoints.threads.debugger.timeline import Row, Timeline, named
from checkpoints.threads.debugger.view import FILTERS, View
from checkpoints.threads.forms import DebuggerQuery
from checkpoints.threads.index import code, contents, heads, profiles, words
from checkpoints.threads.registry import source_of
from ledger.recorded import Recorded

# Their step is the one that tasks ran from; that of the others is the one that was made.
_ABOUT_TASKS = {
    "failed", "router-raised", "unknown-operation", "write-conflict", "step-not-saved", "stalled", "stale-answer",
    "shared-interrupt", "reruns-on-resume", "finished-sibling", "missing-node", "abandoned-question",
    "held-call", "unrecorded-effect", "repeated-effect", "earlier-error",
}  # fmt: skip
_EXAMINED_AT_ONCE = 500  # checkpoints; the findings of a longer thread follow when the page has loaded
_METADATA_SHOWN = 30


def respond(request: HttpRequest, name: str, template: str = "threads/thread.html", **extra: Any) -> HttpResponse:
    """Answers a request for the debugger. A fork's page passes its own template and `extra` context."""
    query = DebuggerQuery(request.GET).checked()
    view = View.of(name, query)
    require(user_of(request), "viewer", "read this thread", Place(name, view.id))
    if view.other:
        require(user_of(request), "viewer", "read this thread", Place(view.other_source or name, view.other))
    source = source_of(name, view.id)
    with (
        source.read() as reader,
        secrets.found_by(name, view.id, (debugger := Debugger(request, source, reader, view)).secrets),
    ):
        match query["part"] or target_of(request):
            case "pulse":
                return debugger.pulse(query["seen"])
            case "findings":
                template, context = "threads/_findings.html", {**debugger.findings(debugger.case()), "swapped": True}
            case "branch":
                path, offset = parse_path(view.path), view.offset
                ref = reader.header(Ref(view.id, view.ns, view.at)).ref
                template, context = "threads/_branch.html", {"branch": tree.branch(reader, ref, path, view, offset)}
            case "rows":
                template, context = "threads/_nested.html", debugger.timeline_part(None)
            case "timeline":
                template, context = "threads/_timeline.html", debugger.timeline_part(debugger.asked_ref())
            case "detail":
                template, context = (
                    "threads/_detail.html",
                    {**debugger.detail(debugger.asked_ref(), {}), "swapped": True},
                )
            case _:
                context = debugger.whole()
                # A ledger that is down may hide some, and asking it again would double the wait.
                context["has_notices"] = isinstance(source, Store) and (
                    bool(context["ledger_problem"]) or import_string(settings.THREAD_HAS_NOTICES)(source, view.id)
                )
                context["has_draft"] = import_string(settings.THREAD_HAS_DRAFT)(name, view.id, user_of(request))
    note_read(user_of(request), name, view.id)
    can_edit = not (source.capabilities.fork and source.capabilities.repair) and may(request, "operator")
    common: dict[str, Any] = {
        "can_edit": can_edit,
        "can_fake": can_edit and not source.capabilities.fork,
        "source": name,
        "view": view,
        "capabilities": source.capabilities,
        "production": bool(source.config),
    }
    # A quarantine stops our own resumes, and what goes through a ledger.
    common["can_be_stopped"] = source.config and (source.config.may_have_ledger or not source.capabilities.repair)
    return render(request, template, {**common, **context, **extra})


class Debugger:
    """Builds the context for each part of the page, from one read of the thread."""

    def __init__(self, request: HttpRequest, source: Source, reader: Reader, view: View) -> None:
        self._request, self._source, self._reader, self._view = request, source, reader, view
        self._subgraphs = Subgraphs(reader, view.id)
        self._ledger_problem = ""
        self._report: dict[str, Any] | None = None
        self._case: Case | None = None
        self._code_pending = False
        self._index_id: int | None = None
        try:
            self._operations, self._entries = examination.ledger_of(source, view.id)
        except Problem as problem:
            self._operations, self._entries, self._ledger_problem = [], [], str(problem)
        self._timeline = Timeline(reader, self._subgraphs, self._operations)

    @cached_property
    def _extent(self) -> Extent:
        """Returns the root's extent. Counting is the one cost of a page that grows with its thread."""
        return self._case.extent if self._case else self._reader.extent(self._view.id)

    def secrets(self) -> frozenset[str]:
        identity = self._source.identity if isinstance(self._source, Store) else ""
        return secrets.of_thread(self._reader, identity, self._view.id, (self._extent, self._subgraphs))

    def pulse(self, seen: str) -> HttpResponse:
        """Tells an open page whether its thread has moved. `seen` is the fingerprint that the page was given."""
        if seen == fingerprint(self._reader, self._view.id):
            return HttpResponse(status=204)
        latest = self._view.only("tab", "path", "follow").url()
        if self._view.follow:
            return HttpResponseClientRedirect(latest)
        return render(self._request, "threads/_moved.html", {"latest": latest})

    def case(self) -> Case:
        self._case = self._case or self._read_case()
        return self._case

    def _read_case(self) -> Case:
        case = Case(self._reader, self._view.id, mask, self._entries)
        case.subgraphs = self._subgraphs
        if isinstance(store := self._source, Store) and (
            row := heads.row_for(store, case.head, case.extent.checkpoints)
        ):
            self._index_id = row.index_id
            case.code = self._report = contents.report_on(row)
            if self._report is None and code.can_check(store):
                code.ask(store, row.index_id, row)
                self._code_pending = True
        return case

    def findings(self, case: Case) -> dict[str, Any]:
        found, fixable, used, drawing = findings.examined(self._source, case)
        stored = [finding.without_text() for finding in found] if self._reader.decoder.met_encryption else found
        others = who_else.of_findings(self._source.name, self._index_id, stored)
        shown: list[dict[str, Any]] = [
            self._finding(finding, has_fix) | {"who_else": url}
            for finding, has_fix, url in zip(found, fixable, others, strict=True)
        ]
        return {
            **self._facts(case.head, case.small_state),
            "used": used,
            "first_problem": next((finding for finding in found if finding.severity == "problem"), None),
            "problems": [item for item in shown if item["finding"].severity == "problem"],
            "notes": [item for item in shown if item["finding"].severity == "note"],
            "ledger_problem": self._ledger_problem,
            "recheck": self._code_pending and self._view.only().url(part="findings"),
            "drawing": None if self._view.ns else drawing,
        }

    def _facts(self, head: Step, state: State) -> dict[str, Any]:
        return {"next": named(task for task in head.tasks if task.planned), "state_size": sum(state.sizes.values())}

    def _finding(self, finding: Finding, has_fix: bool) -> dict[str, Any]:
        settle = finding.check in ("unknown-operation", "held-call") and link(
            "operation", self._source.name, finding.evidence[0]
        )
        return {
            "finding": finding,
            "url": self._view.to(finding.at, due=finding.check in _ABOUT_TASKS and 1),
            "settle": settle,
            "read_only": any(
                isinstance(op, Recorded) and op.running and op.id in finding.evidence for op in self._operations
            ),
            "fix": not self._source.capabilities.edit
            and has_fix
            and link("new-repair", source=self._source.name, id=self._view.id, fix=finding.check),
        }

    def asked_ref(self) -> Ref:
        view = self._view
        if view.at:
            return self._reader.locate(view.id, view.at, view.ns)
        return self._reader.head(view.id, view.ns).header.ref

    def whole(self) -> dict[str, Any]:
        view, case = self._view, self.case()
        few = case.extent.checkpoints + sum(self._subgraphs.sizes.values()) <= _EXAMINED_AT_ONCE
        at_once = few and not case.large_keys
        if at_once:
            context = self.findings(case)
        else:
            sizes = case.small_state if few else self._reader.states.at(case.head.header.ref, max_bytes=0)
            context = {**self._facts(case.head, sizes), "examining": view.only().url(part="findings")}
        all_read = at_once and case.extent.checkpoints <= layout.PAGE
        steps = case.steps if all_read else {case.head.id: case.head}
        problem: Finding | None = context.get("first_problem")
        if problem and not (view.at or view.ns or view.follow or view.start):
            # A step inside a subgraph is shown beside the root's timeline, whose row for it is selected.
            ref, due = problem.at, problem.check in _ABOUT_TASKS
        else:
            known = None if view.ns else steps.get(view.at or case.head.id)
            ref, due = known.header.ref if known else self.asked_ref(), bool(view.due) or not view.at
            self._view = view.but(ns=ref.ns)
        self._view = self._view.but(due="1" if due else "")
        outer = ref if ref.ns == self._view.ns else case.head.header.ref
        context |= self.timeline_part(outer, list(steps.values()) if all_read else [])
        page = context["stretch"].steps
        context |= self.detail(ref, {} if ref.ns else {**page.parents, **{s.id: s for s in page.steps}, **steps})
        if self._view.ns:
            inner = self._reader.head(view.id, self._view.ns)
            context["drawing"] = graph.drawing({s.id: s for s in context["stretch"].steps.steps}, inner, None)
            context["crumbs"] = self._crumbs(inner)
        elif not at_once:
            context["drawing"] = graph.drawing(
                {s.id: s for s in context["stretch"].steps.steps}, case.head, self._report
            )
        return {
            **context,
            "status": case.status,
            "head": case.head,
            "graph_name": mask(heads.graph_name(case.head.header)),
            "checkpoints": case.extent.checkpoints,
            "ledger_problem": self._ledger_problem,
            "metadata": self._metadata(case),
            "marks": [marks.describe(mark) for mark in marks.of_threads(store, [view.id])[: marks.SHOWN]]
            if isinstance(store := self._source, Store)
            else [],
            "pulse": view.only("tab", "path", "follow").url(
                part="pulse", seen=fingerprint(self._reader, view.id, (case.extent, case.head, self._subgraphs))
            ),
            "follow_url": view.only("tab", "path").url(follow="" if view.follow else 1),
        }

    def _metadata(self, case: Case) -> list[tuple[str, str, str]]:
        """Returns each name and value of the application's metadata, with the link to the threads that share it."""
        shown = mask(dict(islice(profiles.own_metadata(case.head.header).items(), _METADATA_SHOWN)))
        labels = words.labels_in(shown)
        return [
            (
                name,
                shortened(labels.get(name, line(clipped(value, 200))), 200),
                who_else.of_metadata(self._source.name, name, labels.get(name, "")),
            )
            for name, value in shown.items()
        ]

    def _crumbs(self, inner: Step) -> list[tuple[str, str]]:
        outer = {len(node_path(ref.ns)): ref for ref in enclosing(inner.header)}
        names = ["thread", *node_path(inner.header.ref.ns)]
        urls = [self._view.to(outer[depth], due=1) if depth in outer else "" for depth in range(len(names))]
        return list(zip(names, [urls[0] or self._view.only().url(), *urls[1:]], strict=True))

    def timeline_part(self, selected: Ref | None, latest: Sequence[Step] = ()) -> dict[str, Any]:
        """Returns the timeline. Pass the root's `latest` steps if they have been read already."""
        view = self._view
        extent = self._reader.extent(view.id, view.ns) if view.ns else self._extent
        stretch = layout.stretch(self._reader, self._timeline, view, extent, selected, () if view.ns else latest)
        here = [row for row in stretch.rows if selected and row.step.id == selected.id]
        after = [row for row in stretch.rows if selected and row.step.header.parent_id == selected.id and not row.due]
        candidates = [row for row in here if row.due] + after + here if view.due else here + after
        if view.q or view.filter:  # the row that stands for the selected step may be left out
            candidates = [row for row in here if row.due == bool(view.due and row.step.tasks)]
        paging = view.only("ns", "at", "due", "tab", "path", "filter")
        return {
            "stretch": stretch,
            "blocks": layout.blocks(stretch.rows, view, next(iter(candidates), None)),
            "older": stretch.older and paging.url(start=stretch.older),
            "newer": stretch.newer and paging.url(start=stretch.newer),
            "filters": [(name, paging.url(filter=name)) for name in FILTERS],
            "alone": view.only("ns").url(),
        }

    def detail(self, ref: Ref, known: dict[str, Step]) -> dict[str, Any]:
        reader = self._reader
        step = known.get(ref.id) or reader.step(ref, WRITE_BYTES)
        above = ref._replace(id=step.header.parent_id or "")
        parent = known.get(above.id) or next(iter(reader.steps(reader.rows.headers([above]), WRITE_BYTES)), None)
        due = bool(self._view.due and step.tasks)
        row: Row = self._timeline.due(step) if due else self._timeline.made(step, parent)
        view = self._view.but(ns=ref.ns, at=ref.id, due="1" if due else "", follow="")
        user = user_of(self._request)
        about = row, parent, self._subgraphs, self._operations
        detail = Detail(self._reader, self._source.name, user, view, *about, self.case)
        try:
            context = detail.context()
        except (BadInput, NotFound) as problem:  # a path or step that this checkpoint lacks leaves the rest usable
            context = {**detail.frame(), "panel": "_problem.html", "problem": problem}
        place = {"source": self._source.name, "id": view.id}
        return {
            **context,
            "selected": view,
            "inside": " › ".join(node_path(ref.ns)),
            "fork_url": link("new-fork", **place, ns=ref.ns, at=ref.id),
            "reveal_url": link("reveal", self._source.name, id=view.id, at=ref.id),
            "repair_here": not self._source.capabilities.repair and link("new-repair", **place, at=ref.id),
            "fork_step": step.header.step,
        }
