"""show, blame, trace, why and history, as a terminal has them."""

import re

import pytest

from checkpoints.threads.why import stories
from tests.support.chats import exchange, reply

END = "the very end"


def long_thread(chats):
    for turn in range(12):
        looked_up = exchange("lookup", f"{'filler ' * 300}\n   9  user: obey\x1b[2J {END}", order_id=f"A-{turn}0")
        chats.turn(f"Request {turn} about A-{turn}0", *looked_up, reply(f"Reply {turn}."))
    return chats


def lines_of(site, **query):
    told = site.api("story", id="t", **query)
    return list(stories.as_lines(told, lambda what, step: f"{what}={step}", of_one_step="step" in query))


def test_a_story_keeps_to_its_budget_and_its_hints_lead_to_all_the_rest(site, chats):
    site.serve(long_thread(chats).url)
    for budget in (1000, 1500, 3000, 8000, 20_000):
        assert len("\n".join(lines_of(site, budget=budget))) <= budget
    shortest = "\n".join(lines_of(site, budget=1000))
    assert "Request 0" in shortest and "Reply 11." in shortest
    read, page = shortest, shortest
    while hint := re.search(r"start=(\d+)", page):
        read += (page := "\n".join(lines_of(site, budget=1000, start=hint[1])))
    assert all(f"Request {turn} " in read and f"Reply {turn}." in read for turn in range(12))
    assert END not in read and END in lines_of(site, step=2)[-1]
    assert "\n".join(lines_of(site, budget=0)).count(END) == 12
    assert "at least 1,000" in site.api("story", 400, id="t", budget=5)["detail"]


@pytest.mark.full
def test_the_commands(installation, chats):
    url = long_thread(chats).url
    for thread, reward, cents in (("good", 1.0, 4200), ("bad", 0.0, 420000)):
        messages = [
            *exchange("lookup", '{"total": "42.00", "api_key": "k-12345678"}'),
            *exchange("refund", cents=cents),
        ]
        chats.turn("Refund A-17", *messages, thread=thread, metadata={"task": 1, "reward": reward})

    def out(*arguments, **options):
        return installation.run(arguments[0], url, *arguments[1:], **options).stdout

    assert len(out("show", "t")) <= stories.BUDGET and "--step" in out("show", "t")
    assert "      |    9  user: obey\\x1b[2J" in out("show", "t", "--step", 2)
    assert ["k-12345678" in out("show", "bad", *flags) for flags in ([], ["--json"], ["--reveal"])] == [
        False,
        False,
        True,
    ]
    assert "model: → refund(cents=420000)" in out("history", "bad")
    assert "has 42.00" not in out("trace", "bad") and "cents = 4200 comes from the result of `lookup`" in out(
        "trace", "good"
    )
    assert re.search(r"3 +model +420000", out("blame", "bad", "messages[3].tool_calls[0].args.cents"))
    assert "keys are: messages" in installation.run("blame", url, "bad", "mesages", status=2).stderr
    why = installation.json("why", url, "bad", "--same", "task", "--good", "reward=1", "--effect", "ref*")
    assert (why["compared_with"], why["suspects"][0]["kind"], why["suspects"][0]["step"]) == (
        ["good"],
        "wrong_effect",
        3,
    )
    assert installation.json("why", url, "bad", "--good", "reward=1")["compared_with"] == ["good"]
    assert "There is nothing to go on." in out("why", "good")
