import json

import pytest

from agentdebug.access.masking import mask

SECRET = "s3cr3t4567890abcdef"


@pytest.mark.parametrize(
    "value",
    [
        {"password": SECRET},
        {"user": {"stripeApiKey": SECRET}},
        {"headers": {"Authorization": SECRET}},
        {"credentials": {"anything": [SECRET]}},
        {"$map": [["access_token", SECRET], [1, 2]]},
        {"$secret": SECRET},
        f"my key is sk-{SECRET}",
        f"curl -H 'Authorization: Bearer {SECRET}'",
        f"postgresql://ana:{SECRET}@db/shop",
        json.dumps({"result": json.dumps({"api_key": SECRET})}),
        f"ValueError(\"bad config {{'token': '{SECRET}'}}\")",
        {f"sk-{SECRET}": 1},
    ],
)
def test_a_secret_is_hidden(value):
    assert SECRET not in json.dumps(mask(value))


def test_a_part_of_a_secret_is_secret():
    assert mask(SECRET, ("credentials", 0, "x")) == {"$masked": True}
    assert mask("pay with 4242 4242 4242 4242") == "pay with [masked]"


@pytest.mark.parametrize(
    "value",
    [
        {"total_tokens": 12, "max_tokens": 5, "key": "A-17", "password": None},
        "the task-management-service is down",
        "order 4242424242424241, id 1f2001df-4d11-6b9a-8002-6d6c8386012a",
        "I forgot my password. Basic plans have no token limit.",
    ],
)
def test_ordinary_data_is_left_alone(value):
    assert mask(value) == value
