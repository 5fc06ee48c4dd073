"""After an erasure, a thread's text is in no file of ours. Of an encrypted thread, it never was in clear."""

import json
import sqlite3
from contextlib import closing, suppress

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from agentdebug.sdk import Held
from tests.support import models
from tests.support.dashboard import Installation
from tests.support.servers import wait_for
from tests.support.team import approved, reached
from tests.support.workshop import Workshop

WORD, KEY = "zymurgitis", "0123456789abcdef"
FIX = {"text": f"{WORD} fixed"}
AGENT = """
    from agentdebug.sdk import Ledger, Refused
    ledger = Ledger(%r)

    @ledger.operation(key="order")
    def refund(order, note):
        effect()
        return f"refunded for {note}"

    @ledger.operation(timeout=0)
    def send_email(body):
        raise ConnectionError(f"lost: {body}")

    def pay(state):
        return {"result": refund("A-1", state["text"])}

    def check(state):
        print("checking", state["text"])
        if "fixed" not in state["text"]:
            raise ValueError(f"No code for {state['text']}")

    def confirm(state):
        return {"result": interrupt(f"Is it {state['text']}?")}

    def notify(state):
        return {"result": send_email(state["text"])}

    graph = chain(%s)
"""


def files_with(word, *folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return sorted(file.name for file in files if word[1:].encode() in file.read_bytes())


def installation(tmp_path, shop, name, **env):
    (tmp_path / "agentdebug.toml").write_text(
        f'[sources.{name}]\nurl = "{shop.store}"\nproject = "{shop.folder}"\ngraph = "agent.py:graph"\n'
        f"allow_writes = true\n[sources.{name}.sandbox]\nallow_weak = true\n"
    )
    return Installation(tmp_path, AGENTDEBUG_CONFIG=str(tmp_path / "agentdebug.toml"), **env)


@pytest.fixture
def workshop(tmp_path):
    with models.provider() as provider:
        yield Workshop(tmp_path, provider)


def experiment(dashboard, source):
    """Gives a fork that was edited and answered."""
    operator, place = dashboard.api(), {"source": source, "thread_id": "t"}
    fork = operator.create("forks", **place, set=FIX)
    operator.post(f"forks/{fork['id']}/answer", answers={fork["asks"][0]["key"]: WORD})
    operator.settled("forks", fork)
    operator.create("forks", **place)
    operator.create("replays", source=source)
    operator.post(f"sources/{source}/marks?id=t", 201, verdict="wrong", comment=f"It said {WORD}.")
    batch = operator.post("batches", 201, source=source, action="repair", reason="all", thread_ids=["t"], set=FIX)
    if reached(operator, "batches", batch, "proposed", "refused")["state"] == "proposed":
        operator.post(f"batches/{batch['id']}/reject", note="one by one")
    return operator.settled("forks", fork)


def repair_and_resume(dashboard, source, reason):
    operator, approver, place = dashboard.api(), dashboard.api("approver"), {"source": source, "thread_id": "t"}
    approver.approve("repairs", operator.create("repairs", **place, set=FIX, reason=reason))
    resumed = approver.approve("resumes", operator.create("resumes", **place, reason=reason))
    assert resumed["state"] == "interrupted", resumed["message"]
    (question,) = operator.get(f"sources/{source}/preflight", id="t")["questions"]
    approver.approve("resumes", operator.create("resumes", **place, answers={question["id"]: f"yes, {WORD}"}))


@pytest.mark.full
def test_an_erased_thread_is_in_no_file_and_its_keyed_call_is_not_repeated(tmp_path, workshop):
    workshop.write(AGENT % (str(workshop.store), "pay, check, confirm, notify")).record(WORD, fails=ValueError)
    with installation(tmp_path, workshop, "former").serving("serve") as dashboard:
        experiment(dashboard, "former")
        repair_and_resume(dashboard, "former", f"because of {WORD}")
    with (ours := installation(tmp_path, workshop, "shop")).serving("serve") as dashboard:
        operator, approver, place = dashboard.api(), dashboard.api("approver"), {"source": "shop", "thread_id": "t"}
        (lost,) = operator.get("sources/shop/operations", state="unsettled")
        said = {"outcome": "confirmed", "result": WORD, "evidence": WORD}
        operator.settled("settlements", operator.post(f"sources/shop/operations/{lost['id']}/settle", 202, **said))
        workshop.record(None)
        hold = operator.post("retention-holds", 201, **place, reason=WORD)
        operator.post(f"retention-holds/{hold['id']}/release")
        wait_for(lambda: operator.get("sources/shop/threads", q=WORD, status="done")["threads"])
        anchor = ours.run("audit", "verify").stdout.split()[-1].rstrip(".")
        assert {name.partition(".")[0] for name in files_with(WORD, tmp_path)} == {"agentdebug", "threads"}

        erasure = reached(operator, "prunes", operator.post("erasures", 201, **place, reason=WORD), "proposed")
        assert approved(approver, "prunes", erasure, "finished", "stopped")["message"] == ""
        assert files_with(WORD, tmp_path) == []
        assert [(op["tool"], op["business_key"]) for op in operator.get("sources/shop/operations")] == [
            ("refund", "A-1")
        ]
        ours.run("audit", "verify", "--anchor", anchor)
        log = [json.loads(line) for line in ours.run("audit", "export").stdout.splitlines()]
        assert {"repair.requested", "settlement.requested", "hold.placed"} <= {
            e["action"] for e in log if "erased" in e
        }
        operator.post("erasures", 404, **place, reason="again")
        session = dashboard.session()
        pages = ("repairs", "repairs/2", "resumes/1", "batches/1", "prunes/1", "audit", "sources/shop/ledger")
        assert {session.get(f"{dashboard.url}/{page}").status_code for page in pages} == {200}

    with pytest.raises(Held, match="erased"):
        workshop.record(WORD, thread="again")
    assert workshop.provider.effects == 1
    with closing(sqlite3.connect(next(tmp_path.rglob("agentdebug.sqlite3")))) as database, database:
        database.execute("UPDATE access_auditentry SET body = replace(body, 'former', 'other') WHERE seal <> ''")
    assert "has been altered" in ours.run("audit", "verify", status=1).stdout


@pytest.mark.parametrize("encrypted", [True, False])
@pytest.mark.full
def test_nothing_of_an_encrypted_thread_is_kept_in_clear(tmp_path, workshop, encrypted):
    workshop.write(AGENT % (str(workshop.store), "check, confirm"))
    with workshop.imported() as agent, workshop.saver() as saver, suppress(ValueError):
        if encrypted:
            saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
        agent.graph.compile(saver).invoke({"text": WORD}, {"configurable": {"thread_id": "t"}})
    env = {"LANGGRAPH_AES_KEY": KEY}
    with installation(tmp_path, workshop, "shop", **env).serving("serve") as dashboard:
        fork = experiment(dashboard, "shop")
        assert (fork["state"], fork["edits"][0]["new"]) == ("finished", f"{WORD} fixed")
        assert any(f"No code for {WORD}" in found["message"] for found in dashboard.api().get("forks", source="shop"))
        repair_and_resume(dashboard, "shop", "a reason")
        assert bool(files_with(WORD, tmp_path)) is not encrypted
    with installation(tmp_path, workshop, "shop").serving("serve") as dashboard:
        assert (WORD in json.dumps(dashboard.api().get(f"forks/{fork['id']}"))) is not encrypted
        assert dashboard.session().get(f"{dashboard.url}/sources/sandbox/thread?id={fork['id']}").status_code == 200


def test_a_thread_that_tried_anothers_operation_and_was_deleted_is_erased(tmp_path, workshop):
    workshop.write(AGENT % (str(workshop.store), "pay")).change(
        "    effect()", '    raise Refused if note == "hello" else OSError'
    )
    workshop.record(thread="first", fails=Exception).record(WORD, fails=OSError).change("pay)", "check)")
    workshop.record("fixed quillfeather", thread="only indexed")
    with (ours := installation(tmp_path, workshop, "shop")).serving("serve") as dashboard:
        operator = dashboard.indexed().api()
        (lost,) = operator.get("sources/shop/operations")
        said = {"outcome": "confirmed", "result": WORD, "evidence": WORD}
        operator.settled("settlements", operator.post(f"sources/shop/operations/{lost['id']}/settle", 202, **said))
        for thread, word in (("only indexed", "quillfeather"), ("t", WORD)):
            with workshop.saver() as saver:
                saver.delete_thread(thread)
            wait_for(lambda word=word: not operator.get("sources/shop/threads", q=word)["threads"])
            assert files_with(word, tmp_path)
            erasure = operator.post("erasures", 201, source="shop", thread_id=thread, reason="asked for")
            approved(dashboard.api("approver"), "prunes", reached(operator, "prunes", erasure, "proposed"), "finished")
            assert files_with(word, tmp_path) == []
    ours.run("audit", "verify")
