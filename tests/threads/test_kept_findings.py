"""The findings of a long thread are kept, and are never shown once anything that they rest on has changed."""

import time
from unittest.mock import PropertyMock, patch

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from checkpoints.doctor.case import Case, Entry
from checkpoints.production.resumes import contexts
from checkpoints.production.retention import local_copies
from checkpoints.threads import examination, moving, remembered
from checkpoints.threads.debugger import findings
from checkpoints.threads.index import contents
from tests.support.chats import reply, scripted
from tests.support.orders import saver_at

THREAD = {"configurable": {"thread_id": "t"}}


class Long:
    """A thread whose last step failed. It counts how often pages have it examined."""

    def __init__(self, site, chats, diagnose):
        self.site, self.chats, self._diagnose = site, chats, diagnose
        chats.turn("Hello", *(reply(f"Reply {n}") for n in range(4)))
        with saver_at(chats.url) as saver:
            self.steps = list(saver.list(THREAD))
        self.fail(0, "Refused: quillfeather")
        site.serve(chats.url)
        assert "Refused: quillfeather" in self.findings()

    def fail(self, back, error):
        """Stores an error for the task that runs from a step, as a second run of it would."""
        step = self.steps[back]
        task = step.pending_writes[0][0] if step.pending_writes else "task"
        with saver_at(self.chats.url) as saver:
            saver.put_writes(step.config, [("__error__", error)], task, "~__pregel_pull, model")

    def findings(self):
        return self.site.thread("t", part="findings")

    @property
    def examinations(self):
        return self._diagnose.call_count


@pytest.fixture
def diagnose(monkeypatch):
    findings._kept.clear()
    monkeypatch.setattr(moving, "_SHORT", 3)
    with patch.object(findings, "diagnose", wraps=findings.diagnose) as spy:
        yield spy


@pytest.fixture
def long(site, chats, diagnose):
    return Long(site, chats, diagnose)


def test_the_page_its_fragment_and_the_api_share_one_examination(long):
    kept = long.site.thread("t"), long.findings(), long.site.api("thread", id="t")
    assert long.examinations == 1
    with patch.object(findings, "_may_be_kept", return_value=False):
        assert (long.site.thread("t"), long.findings(), long.site.api("thread", id="t")) == kept
    assert long.examinations == 4


def test_rows_that_change_below_an_unmoved_head_are_seen(long):
    long.fail(0, "Another reason")
    assert "Another reason" in long.findings()
    long.chats.turn("Go on", reply())
    assert "In an earlier turn, model raised Another reason" in long.findings()
    long.fail(0, "Its substitute")
    assert "In an earlier turn, model raised Its substitute" in long.findings()
    before = long.examinations
    long.fail(2, "One more row")
    long.findings()
    assert long.examinations == before + 1


def test_a_new_turn_is_seen(long):
    long.chats.turn("Go on", reply("Cut", finish_reason="length"))
    assert "Reply cut off" in long.findings()


def test_the_ledger_and_the_report_on_the_code_are_seen(long):
    unknown = Entry("op-1", "refund", "unknown", None, "model")
    with patch.object(examination, "ledger_of", return_value=([], [unknown])):
        assert "Outcome unknown" in long.findings()
    assert "Outcome unknown" not in long.findings()
    with patch.object(contents, "report_on", return_value={"refusal": "No such graph."}):
        assert "No such graph." in long.findings()


def test_a_secret_that_becomes_known_is_masked(long):
    with patch.object(contexts, "secrets_given", return_value=frozenset({"quillfeather"})):
        assert "Refused: [masked]" in long.findings()


def test_other_masking_rules_and_prices_are_seen(long, tmp_path, use_config):
    rules = '[masking]\npatterns = ["quill[a-z]+"]\n'
    for name, more, expected in (
        ("masking", "", "Refused: [masked]"),
        ("prices", '[prices."gpt-4o"]\ninput = 10000\noutput = 0', "$4.00"),
    ):
        (file := tmp_path / f"{name}.toml").write_text(rules + more)
        use_config(file)
        assert expected in long.findings()


def test_a_thread_stalls_by_waiting_alone(site, chats, diagnose):
    chats.turn("Hello", *(reply(f"Reply {n}") for n in range(4)))
    chats.turn("Go on", reply(), interrupt_before=["model"])
    site.serve(chats.url)
    assert "`model` is due" in str(site.api("thread", id="t")["findings"])
    with patch.object(Case, "idle_seconds", PropertyMock(return_value=3600)):
        assert "over 15 minutes" in str(site.api("thread", id="t")["findings"])


def test_retention_and_time_leave_nothing_behind(long, monkeypatch):
    assert findings._kept
    local_copies.update_index(long.site.store, ["t"])
    assert not findings._kept
    findings._kept.clear()  # which ends its timer
    monkeypatch.setattr(remembered, "SECONDS", 0.01)
    long.findings()
    assert long.examinations == 2
    deadline = time.monotonic() + 30
    while findings._kept:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_nothing_of_an_encrypted_thread_is_kept(site, chats, diagnose, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", key := "k" * 32)
    with saver_at(chats.url) as saver:
        saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=key.encode())
        script = [*(reply(f"Reply {n}") for n in range(4)), reply("Cut", finish_reason="length")]
        scripted(script).compile(saver).invoke({"messages": [("user", "Hello")]}, THREAD)
    site.serve(chats.url)
    assert "Reply cut off" in site.thread("t")
    assert not findings._kept
