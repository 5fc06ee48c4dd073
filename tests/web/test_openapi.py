"""The API's document, and schemathesis against a served instance."""

import json
import os
import re
import subprocess

import pytest
import requests
import schemathesis
from django.urls import get_resolver

from tests.memories.test_memories import fill
from tests.support import reference
from tests.support.dashboard import COMMAND, Installation
from tests.support.installs import ROOT
from tests.support.orders import Orders

# For each page, the operations that do what it does. `~` is sources/{source}, and `#` is an id.
REVIEW = "GET {0}/#, POST {0}/#/approve, POST {0}/#/reject"
PAGES = {
    "inbox mute": "GET inbox, GET sources, POST inbox/#/mute",
    "threads": "GET ~/threads",
    "mark": "GET ~/marks, POST ~/marks",
    "usage thread-usage": "GET ~/usage, GET ~/thread/usage",
    "thread reveal": "GET ~/thread, GET ~/history, GET ~/state, GET ~/diff, GET ~/blame, GET ~/search, GET ~/story",
    "side-by-side": "GET ~/side-by-side, GET ~/trace, GET ~/why",
    "new-bisection bisection": "GET bisections, POST bisections, GET bisections/#, POST bisections/#/cancel",
    "object download-object": "GET ~/object, GET ~/object/download",
    "memories memory-item": "GET ~/memory/namespaces, GET ~/memory/items, GET ~/memory/item",
    "forks new-fork draft edit": "GET forks, POST forks, GET ~/fakes, PUT ~/fakes/#",
    "fork": "GET forks/#, DELETE forks/#, POST forks/#/answer, POST forks/#/cancel, GET forks/#/steps/#",
    "compare-fork pair-forks export-fork": "GET forks/#/comparison, POST forks/#/export",
    "replays replay": "GET replays, POST replays, GET replays/#, POST replays/#/cancel",
    "repairs waiting-count": "GET repairs, GET resumes, GET batches, GET prunes",
    "new-repair repair": f"GET ~/fixes, POST repairs, POST repairs/#/undo, {REVIEW.format('repairs')}",
    "new-resume resume": f"GET ~/preflight, POST resumes, POST resumes/#/cancel, {REVIEW.format('resumes')}",
    "new-batch batch": f"POST batches, POST batches/#/continue, POST batches/#/cancel, {REVIEW.format('batches')}",
    "retention prune": f"POST prunes, POST prunes/#/stop, GET prunes/#/threads, {REVIEW.format('prunes')}",
    "keep": "POST erasures, GET retention-holds, POST retention-holds, POST retention-holds/#/release",
    "shapes report": "GET ~/shapes, GET ~/report",
    "notices quarantine": "GET ~/quarantine, POST quarantines, POST quarantines/release",
    "protection protection-summary": "GET ~/protection, POST ~/fence",
    "ledger": "GET ~/operations, GET ~/holds, GET compensations, POST ~/holds/#/decide, POST ~/operations/#/settle",
    "operation": f"POST ~/operations/#/lookup, POST compensations, {REVIEW.format('compensations')}",
    "settlement compensation": "POST settlements/#/approve, POST settlements/#/reject",
    "audit audit-export": "GET audit, GET audit/export, GET audit/verify",
    "account": "GET account, POST tokens/#/revoke",
    "users": "GET users, POST users",
    "user": "POST users/#, POST users/#/link, POST tokens, POST grants, POST grants/#/revoke",
    "health metrics": "GET health",
}
BROWSERS_ONLY = {"sign-in", "sign-out", "enter", "sign-on", "sign-on-callback", "switch-user", "guide"}


def test_what_a_page_does_the_api_does():
    pages = {name for name in get_resolver().reverse_dict if type(name) is str}
    assert pages - BROWSERS_ONLY - {"mcp"} == {name for names in PAGES for name in names.split()}
    offered = {re.sub(r"{\w+}", "#", route.replace("sources/{source}", "~")) for route, _ in reference.routes()}
    assert {route for routes in PAGES.values() for route in routes.split(", ")} - offered == set()


def test_the_document_is_valid_and_gives_each_operation_its_right_reply_and_errors(db, client):
    document = client.get("/api/v1/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert "/api/v1/forks" in document["paths"]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    for operation in operations:
        (success,) = (reply for status, reply in operation["responses"].items() if status < "300")
        assert operation["x-right"] and success["content"], operation["operationId"]
        assert operation["responses"].keys() >= {"401", "403", "404", "422"}


def test_every_reply_but_a_download_has_a_schema():
    replies = {
        route: next(reply["content"] for status, reply in operation["responses"].items() if status < 300)
        for route, operation in reference.routes()
    }
    typed = re.compile(r'#/components/schemas/|"additionalProperties": \{"')  # a class, or a mapping with typed values
    untyped = {route for route, content in replies.items() if not typed.search(json.dumps(content))}
    assert untyped == {"GET sources/{source}/object/download", "POST forks/{fork_id}/export", "GET audit/export"}


def beyond_json(document, known):
    """Requests with half a character, NaN or deep nesting in each field in turn, which schemathesis cannot send."""
    half, deep = "\ud800", json.loads("[" * 300 + "]" * 300)
    odd = [half, [half], {half: half}, {"cents": half}, {"cents": float("nan")}, {"cents": deep}]
    for path, methods in document["paths"].items():

        def real(name, area=path.split("/")[3]):  # noqa: B008
            return (known.get(f"{area}.{name}") or known.get(name) or ["1"])[0]

        for method, operation in methods.items():
            if body := operation.get("requestBody"):
                name = re.search(r"schemas/(\w+)", json.dumps(body))[1]
                schema, url = (
                    document["components"]["schemas"][name],
                    re.sub(r"{(\w+)}", lambda m: str(real(m[1])), path),
                )
                fields = schema["properties"]
                usual = {key: real(key) for key in fields if key in schema.get("required", ()) or key == "reason"}
                usual |= {key: {"cents": 5} for key in fields.keys() & {"set", "fakes"}}
                yield from ((method, url, json.dumps({**usual, key: value})) for key in fields for value in odd)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_schemathesis_finds_no_server_error(backend, tmp_path, request):
    server = request.getfixturevalue("postgres") if backend == "postgres" else None
    orders = Orders(tmp_path, server and server.create())
    threads = [
        orders.start("checkout", cents=0),
        orders.start("notes", notes=["a"]),
        orders.killed(cents=5, guarded=True),
    ]
    fill(orders.url)
    installation = Installation(tmp_path, AGENTDEBUG_CONFIG=orders.config_file())
    installation.env |= {"AGENTDEBUG_DATABASE_URL": server.create()} if server else {}
    installation.run("migrate")
    with installation.serving("serve") as dashboard:
        api = dashboard.indexed().api()
        installation.run("user", "add", "someone", "--role", "viewer")
        token = installation.run("user", "add", "the-fuzzer", "--role", "admin", "--token").stdout.split()[-1]
        steps = [step["checkpoint_id"] for step in api.get("sources/default/history", id=threads[0])["steps"]]
        repair = api.create("repairs", thread_id=threads[0], set={"cents": 5}, reason="a test")
        faults, groups = [], [group["id"] for group in api.get("inbox")["groups"]]
        known = {
            "source": ["default"],
            **dict.fromkeys(("id", "thread_id"), threads),
            **dict.fromkeys(("at", "old", "new"), steps),
            "user": ["someone"],
            "users.name": ["someone"],
            "fork_id": [api.create("forks", thread_id=thread)["id"] for thread in threads[:2]],
            "replay_id": [api.create("replays", limit=1)["id"]],
            "repairs.id": [repair["id"]],
            "resumes.id": [api.create("resumes", thread_id=threads[0])["id"]],
            "operation_id": [operation["id"] for operation in api.get("sources/default/operations")],
            "prunes.id": [api.create("prunes", older_than="1d", reason="a test")["id"]],
            "batches.id": [api.create("batches", action="resume", thread_ids=threads, reason="a test")["id"]],
            "batches.action": ["repair", "resume"],
            "group_id": groups,
            "thread_ids": [threads],
            "older_than": ["1d"],
            "reason": ["a test"],
            "role": ["viewer"],
            "path": ["cents", "notes[0]"],
            "key": ["profile"],
            "token_id": [2**31, 2**70, 0],
            "namespace": ["users", "users.u_1"],
        }
        for method, path, body in beyond_json(requests.get(f"{dashboard.url}/api/v1/openapi.json").json(), known):
            sent = requests.request(
                method, dashboard.url + path, data=body, headers={"Authorization": f"Bearer {token}"}
            )
            faults += [(path, body[:200])] * (sent.status_code >= 500)
        command = [COMMAND.with_name("schemathesis"), "run", f"{dashboard.url}/api/v1/openapi.json"]
        command += ["--header", f"Authorization: Bearer {token}", "--max-redirects", "0", "--seed", "1"]
        command += [
            "--checks",
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        ]
        command += ["--phases", "coverage,fuzzing", "--max-examples", os.environ.get("FUZZ_EXAMPLES", "15")]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-shrink", "--no-color"]
        hooks = {"SCHEMATHESIS_HOOKS": str(ROOT / "tests/support/fuzzing.py"), "FUZZ_KNOWN": json.dumps(known)}
        # It cannot take ids from replies that hold the deep values from above. The hooks give it ids.
        settings = (f"phases.{phase}.extra-data-sources.responses = false\n" for phase in ("coverage", "fuzzing"))
        (tmp_path / "schemathesis.toml").write_text("".join(settings))
        done = subprocess.run(command, cwd=tmp_path, env={**installation.env, **hooks}, capture_output=True, text=True)
        print(done.stdout)
        assert (done.returncode, faults) == (0, []), done.stderr
        assert api.get("audit", actor="the-fuzzer", action="fork.created"), "no request got as far as a fork"
