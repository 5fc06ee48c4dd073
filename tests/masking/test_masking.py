import json
from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.core.errors import BadInput
from agentdebug.masking import mask, repeats, scrub
from agentdebug.masking.secret_values import secrets_in
from checkpoints.threads.edits import unmasked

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
        {"$map": 5, "token": SECRET},
        f"cents\n  Field required [type=missing, input_value={{'order': 'A-1', 'pass...{SECRET}'}}, input_type=dict]",
        repr(f"password\n  Input should be a number [type=int_parsing, input_value='{SECRET}', input_type=str]"),
    ],
)
def test_a_secret_is_hidden(value):
    assert SECRET not in json.dumps(mask(value))


@pytest.mark.parametrize(
    "form",
    [
        "Authorization: Token {}",
        "Cookie: theme=dark; sessionid={}",
        'password  = "{}"',
        "DB_PASS={}",
        "**API key:** {}",
        "<ns:password>{}</ns:password>",
        "mysql --password {} shop",
        "curl -s -u bob:{} https://example.com",
        "My password is {}.",
        "- name: DB_PASSWORD\n  value: {}",
        "[('x-api-key', '{}')]",
        "https://files.example.com/a?sv=1&sig=Ab{}",
        "https://hooks.slack.com/services/T0/B0/{}",
        *(f"use {prefix}{{}} here" for prefix in ("gsk_", "hf_", "npm_", "shpat_", "SG.", "github_pat_", "AIza")),
    ],
)
def test_a_secret_is_known_in_text_however_deeply_that_is_quoted(form):
    text = form.format(SECRET)
    assert SECRET not in json.dumps(mask([text, json.dumps({"result": text}), repr(ValueError(text))]))


@pytest.mark.parametrize(
    "value", [[["x-api-key", SECRET]], {"name": "DB_PASSWORD", "value": SECRET}, {"Key": "token", "Value": SECRET}]
)
def test_a_secret_is_known_beside_its_name(value):
    assert SECRET not in json.dumps([mask(value), scrub(value)])


@pytest.mark.parametrize("card", ["3782 822463 10005", "2223-0031-2200-3222", "6011111111111117", "3056 930902 5904"])
def test_cards_of_every_network_are_hidden(card):
    assert mask(f"My card is {card}.") == "My card is [masked]."


@given(st.text(st.characters(exclude_categories=["Cs", "Z", "Cc"]), min_size=6, max_size=30))
def test_a_repeat_is_hidden_however_code_quotes_it(middle):
    secret = f"Q7{middle}Z9"
    with repeats.hiding(lambda: secrets_in({"user": {"password": secret}})):
        for quoted in (str, json.dumps, repr, quote, lambda text: json.dumps(json.dumps(text))):
            assert mask(quoted(secret)).strip("\"'\\") == "[masked]"


def test_what_a_secrets_field_says_about_itself_stays_readable_elsewhere():
    state = {"token": "expired", "credentials": {"type": "service_account"}, "pin": "4821"}
    with repeats.hiding(lambda: secrets_in(state)):
        shown = mask("The service_account expired. Order 148210 costs 4821.50. You typed 4821.")
    assert shown == "The service_account expired. Order 148210 costs 4821.50. You typed [masked]."


def test_a_short_secret_is_masked_as_a_number_too_but_a_quantity_that_equals_it_is_not():
    with repeats.hiding(lambda: secrets_in({"pin": 48213, "user": {"pin": "4821"}, "cvv": 123})):
        repeated = {"code": 48213, "typed": [4821], "answer": 123}
        assert mask(repeated) == {"code": {"$masked": True}, "typed": [{"$masked": True}], "answer": {"$masked": True}}
        assert mask(equal := {"total_cents": 48213, "rowCount": 4821, "apples": 123}) == equal
        assert (mask(4821, ("order", "amount")), mask(4821, ("code",))) == (4821, {"$masked": True})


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
        "Set npm_config_registry_of_the_project, as the password is required. Shipping: 3 days. At 1735430400123456.",
        ["password", "username"],
    ],
)
def test_ordinary_data_is_left_alone(value):
    assert mask(value) == value


@pytest.fixture
def configured(tmp_path, use_config):
    rules = 'keys = ["Date of birth", "customer.name"]\npersonal = ["email", "phone", "iban"]'
    (tmp_path / "agentdebug.toml").write_text(f"[masking]\n{rules}")
    use_config(tmp_path / "agentdebug.toml")


@pytest.mark.parametrize(
    ("value", "personal"),
    [
        ({"dateOfBirth": "1990-01-31"}, "1990"),
        (json.dumps({"date_of_birth": "1990-01-31"}), "1990"),
        ({"order": {"customer": [{"name": "Zeb"}]}}, "Zeb"),
        ({"customer": {"$object": "Customer", "module": "shop", "fields": {"name": "Zeb"}}}, "Zeb"),
        ({"customer": {"$map": [["name", "Zeb"], [1, 2]]}}, "Zeb"),
        ("KeyError(\"{'name': 'Zeb'}\")", "Zeb"),
        ("write to zeb.b+shop@mail.example.org.", "zeb"),
        ("call +49 30 901820 or (415) 555-0132", "0"),
        ("pay DE89 3704 0044 0532 0130 00 today", "0"),
    ],
)
def test_configured_personal_fields_are_hidden(configured, value, personal):
    assert personal not in json.dumps(mask(value)) + json.dumps(scrub(value))


def test_a_nested_field_is_hidden_only_where_it_is_nested(configured):
    ordinary = {"name": "lamp", "customer": {"tier": "gold"}, "said": "order 20261225, 1234.56 EUR at 2026-12-25"}
    assert (mask(ordinary), mask("Zeb", ("customer", "name"))) == (ordinary, {"$masked": True})


people = st.lists(st.fixed_dictionaries({"role": st.sampled_from("ab"), "password": st.uuids().map(str)}), max_size=4)


@given(people, st.data())
def test_an_edit_never_moves_a_masked_value_to_another_item(real, data):
    """Items are dropped, and some that stay are changed. That is either done exactly, or refused."""
    kept = [(item, data.draw(st.booleans())) for item in real if data.draw(st.booleans())]
    meant = [{**item, "role": item["role"] + "+" * changed} for item, changed in kept]
    with suppress(BadInput):
        assert unmasked(real, mask(meant), "people") == meant
