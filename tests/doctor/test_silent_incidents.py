"""Each thread that went wrong without an error gets its finding at the step at fault, and a healthy one no problem."""

import json

import pytest

from tests.support.stores import FIXTURES, copy_of

INCIDENTS = FIXTURES / "silent-incidents"
EXPECTED = {file.parent.name: json.loads(file.read_text()) for file in sorted(INCIDENTS.glob("*/expect.json"))}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_diagnosed_and_reaches_the_inbox(name, site, tmp_path):
    expected = EXPECTED[name]
    site.serve(copy_of(INCIDENTS / name, tmp_path))
    thread, inbox = site.api("thread", id=expected["thread_id"]), site.get("/api/v1/inbox").json()
    assert thread["status"] == expected["status"]
    if expected["severity"] is None:
        assert ([found for found in thread["findings"] if found["severity"] == "problem"], inbox["groups"]) == ([], [])
        return
    right = [
        found
        for found in thread["findings"]
        if (found["step"], found["severity"]) == (expected["step"], expected["severity"])
        and any(word.lower() in " ".join([found["message"], *found["evidence"]]).lower() for word in expected["any_of"])
    ]
    assert right, thread["findings"]
    groups = inbox["groups" if expected["severity"] == "problem" else "notes"]
    assert right[0]["message"] in [group["message"] for group in groups]
    assert [row["thread_id"] for row in site.api("threads", check=right[0]["check"])["threads"]] == [
        thread["thread_id"]
    ]
    assert right[0]["message"].replace("`", "") in site.thread(thread["thread_id"])
