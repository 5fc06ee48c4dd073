"""An edit reaches a task that is due by Send, which holds a copy of its input. The agent's book counts the effects."""

import pytest

from tests.production.test_inner_repairs import inner_head, resumed
from tests.production.test_repairs import propose

pytestmark = pytest.mark.full


def test_a_corrected_tool_call_is_made_as_the_history_shows_it(orders, operator, approver):
    orders.invoke(thread := "supervised-2", {"messages": [thread]})
    values = {"messages[3].tool_calls[0].args.cents": 9}
    repair = approver.approve("repairs", propose(operator, thread, values, at=inner_head(orders, thread)))
    assert (repair["state"], repair["message"]) == ("applied", "")
    assert resumed(operator, approver, thread) == ("finished", "")
    assert orders.effects(thread) == ["reserve", "charge 9"]
