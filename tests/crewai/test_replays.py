"""Replays of real CrewAI runs in which parallel work goes at another pace than it did."""

import pytest

from tests.support.crewai import shop_in

pytestmark = pytest.mark.sources


def test_changed_code_is_named_at_its_own_step_whichever_parallel_call_gets_there_first(tmp_path):
    """The fee ends last in the source, and is tried first in the replay."""
    refund, fee = '        return post("refund", order=order, cents=cents)[', '        return f"{cents // 100}'
    with shop_in(tmp_path) as own:
        with own.changed(fee, f'        __import__("time").sleep(1)\n{fee}'):
            own.record("crew:whole")
        with own.changed(refund, f"        sum(range(5 * 10**7))\n{refund}"), own.changed("// 100", "// 50"):
            said = own.installation.run("replay", *own.options, status=1).stdout
    assert "diverged" in said and "The code of `fee` has changed" in said
