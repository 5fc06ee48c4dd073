"""Resumes of runs in which CrewAI names, caches or ends a call in one of its less common ways."""

import json
import shutil

import pytest

from tests.crewai.test_production import desk_of, reasons
from tests.support import crewai
from tests.support.servers import wait_for
from tests.support.stores import FIXTURES

pytestmark = pytest.mark.sources


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    def misspelling(request, scripted=crewai.scripted):
        reply = scripted(request)
        is_meant = "order misspelt" in json.dumps(request)
        return {"content": reply["content"].replace("Action: refund", "Action: Refunds")} if is_meant else reply

    with crewai.shop_in(tmp_path_factory.mktemp("shop")) as shop, pytest.MonkeyPatch.context() as patch:
        patch.setattr(crewai, "scripted", misspelling)
        shutil.copy(FIXTURES / "crewai/oddities/oddities.py", shop.project)
        names = "cached", "namesakes", "misspelt", "held", "told", "twins", "login", "stopped", "killed"
        shop.crews = shop.record(*(f"odd:{name}" for name in names), down=["mail"])
        with desk_of(shop) as desk:
            yield desk


def operations(desk, order):
    return desk.api.get("sources/default/operations", q=desk.shop.crews[order])


def test_a_call_that_the_crews_cache_would_have_answered_is_not_sent(desk):
    desk.resume(desk.shop.crews["cached"])
    assert desk.refunds("cached") == [5]


def test_the_second_of_two_tools_with_one_name_is_not_called_again(desk):
    desk.resume(desk.shop.crews["namesakes"])
    assert (desk.refunds("namesakes"), len(desk.shop.sent("credit"))) == ([5], 1)


def test_a_tool_whose_name_the_model_misspelt_is_one_call_and_is_not_called_again(desk):
    assert [operation["state"] for operation in operations(desk, "misspelt")] == ["confirmed"]
    desk.resume(desk.shop.crews["misspelt"])
    assert desk.refunds("misspelt") == [5]


def test_a_call_in_words_that_was_held_does_not_count_as_made(desk):
    (hold := desk.shop.data / "hold").touch()
    desk.resume(desk.shop.crews["held"], "held")
    hold.unlink()
    assert (operations(desk, "held"), desk.refunds("held")) == ([], [])
    desk.resume(desk.shop.crews["held"])
    assert desk.refunds("held") == [5]


def settle(desk, order, result):
    (operation,) = operations(desk, order)
    assert operation["state"] == "unknown"
    path = f"sources/default/operations/{operation['id']}"
    desk.api.post(f"{path}/settle", 202, outcome="confirmed", evidence="The bank has it.", result=result)
    wait_for(lambda: desk.api.get(path)["state"] == "confirmed", 90, "the settlement")


def test_a_call_in_words_that_was_cut_off_is_unknown(desk):
    desk.resume(crew := desk.shop.crews["stopped"], "failed")
    settle(desk, "stopped", "r-77")
    desk.resume(crew)
    assert (desk.refunds("stopped"), desk.state(crew)["task_outputs"][1]) == ([5], {"pay until stopped": "Done: r-77"})


def test_the_reply_that_led_to_a_call_without_an_end_is_not_asked_for_again(desk, monkeypatch):
    def second_thoughts(request, scripted=crewai.scripted):
        return scripted(json.loads(json.dumps(request).replace("Pay 5 cents", "Pay 6 cents")))

    desk.resume(desk.shop.crews["killed"], "held")
    settle(desk, "killed", "r-78")
    monkeypatch.setattr(crewai, "scripted", second_thoughts)
    desk.resume(desk.shop.crews["killed"])
    assert desk.refunds("killed") == [5]


def test_a_task_whose_callback_may_have_acted_is_not_called_safe(desk):
    notes = len(desk.shop.sent("note"))
    resume = desk.resume(desk.shop.crews["told"])
    assert len(desk.shop.sent("note")) == notes + 1
    assert resume["preflight"]["verdict"] == "cannot_tell" and "callbacks" in reasons(resume)


def test_parallel_tasks_whose_descriptions_begin_alike_stay_apart(desk):
    mails = len(desk.shop.sent("mail"))
    repair = desk.repair(crew := desk.shop.crews["twins"], set={"inputs.note": "checked"})
    (file,) = (desk.shop.checkpoints / f"agentdebug-repair-{repair['id']}").iterdir()
    written = [bool(task["output"]) for task in json.loads(file.read_bytes())["entities"][0]["tasks"]]
    desk.resume(crew)
    assert (sorted(desk.refunds("twins")), len(desk.shop.sent("mail"))) == ([1, 2], mails + 1)
    assert written == [False, True, False]


def test_a_secret_of_the_state_reaches_neither_a_page_nor_our_database(desk):
    failed = desk.resume("login", "failed")
    assert "Neither [masked] nor [masked] will do." in failed["message"]
    assert desk.shop.sent("mail")[-1] == {"text": "old-pässword-1"}
    shown = json.dumps([failed, desk.api.get("sources/default/thread", id="login")])
    ours = b"".join(file.read_bytes() for file in (desk.shop.folder / "home").rglob("*") if file.is_file())
    assert not any(part in text for part in (b"ssword-1", b"t0ken-2") for text in (shown.encode(), ours))


def test_the_preflight_says_that_a_newer_checkpoint_cannot_be_read(desk):
    crew = desk.shop.record("crew:torn", down=["summary"])["torn"]
    files = [file for file in (desk.shop.checkpoints / "main").iterdir() if crew.encode() in file.read_bytes()]
    newest = max(files, key=lambda file: file.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:1000])
    assert "cannot be read" in json.dumps(desk.api.create("resumes", thread_id=crew)["preflight"]["reasons"])
