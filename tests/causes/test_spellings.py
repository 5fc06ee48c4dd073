"""A value is found however a person or a tool writes it, and never inside another value."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints.history.spellings import Text, Wanted, parts_of

FOUND = [
    (1200, "amount", "It was $1,200.00 in all", "1,200.00"),
    (1200.5, "amount", "Das macht 1.200,50 €", "1.200,50"),
    (1200, "amount", "about 1 200 euros", "1 200"),
    (125000, "amount", "₹1,25,000", "1,25,000"),
    (1200, "amount", "say 1.2k.", "1.2"),
    (42.5, "amount", "42,50 EUR", "42,50"),
    ("42.50", "amount", '{"total": 42.5}', "42.5"),
    (42, "amount", "EUR42 only", "42"),
    (2, "bags", "Two bags, please", "Two"),
    (250, "amount", "two hundred and fifty dollars", "two hundred and fifty"),
    (3, "nights", "for 2-3 nights", "3"),
    (4200, "cents", "a total of 42.00", "42.00"),
    (4200, "amount_cents", "refund €42", "42"),
    (42, "amount", '{"total_cents": 4200}', "4200"),
    (8, "seat", "seats 7,8,9", "7,8,9"),
    (4711, "order_id", "order ORD-4711.", "4711"),
    ("#W123", "order_id", "my order is w123!", "w123"),
    ("A-17", "order_id", "Order a17", "a17"),
    ("basic_economy", "cabin", "in Basic Economy", "Basic Economy"),
    ("Müller", "name", "Frau MÜLLER", "MÜLLER"),
    ("A-17", "order_id", "订单A-17坏了", "A-17"),
    ("Ankara", "city", "İİİ to Ankara", "Ankara"),
    ("2024-05-20", "date", "on May 20th", "May 20th"),
    ("2024-05-20", "date", "the 20th of May, 2024", "20th of May, 2024"),
    ("2024-05-20", "date", "am 20.05.2024", "20.05.2024"),
    ("2024-05-20", "date", "by 5/20/24", "5/20/24"),
    ("2024-05-21", "date", "May 20th or 21st", "May 20th or 21st"),
    ("2024-05-20", "date", '"2024-05-20T10:00:00Z"', "2024-05-20"),
    ("May 20, 2024", "date", "2024-05-20", "2024-05-20"),
    ("2024-05-20T15:30:00", "at", "May 20 at 3:30 pm", "May 20"),
    (True, "insured", '{"insured": true}', 'insured": true'),
    (450, "amount", "id,qty,price\n7731,2,450", "450"),
    (7731, "order", "Orders\n7731", "7731"),
    (678, "price", "id,qty,price\n12,345,678", "678"),
    (1200, "price", 'id,price\n12,"1,200"', "1,200"),
    (450, "price", "A-17,450", "450"),
    (975, "amount", "[[101,250],[102,975]]", "975"),
    (1200, "amount", '["1,200",5]', "1,200"),
    (200, "amount", "请退款200元", "200"),
    (20000, "amount", "退款2万元", "2"),
    (-50, "amount", "a balance of -$50", "50"),
    (50, "amount", "Lamp - 50 euros", "50"),
    (21, "day", "on May 21", "21"),
    (21, "amount", "on May 21, pay 21.00", "21.00"),
    (4200, "cents", '{"total": 4200.0}', "4200.0"),
    ("meier@corp.com", "to", "Write to <Meier@corp.com>.", "Meier@corp.com"),
]
NOT_FOUND = [
    (42, "amount", "order B-42"),
    (42, "amount", "it was 420, or 4.2, or 42.5"),
    (55, "amount", "credit_card_1955700"),
    (20, "amount", "on 2024-05-20 at 10:20"),
    (200, "amount", "$1,200"),
    (420000, "cents", '{"total": "4200"}'),
    (420000, "cents", '{"total_cents": 4200.00}'),
    (4200, "percent", "42.00"),
    ("A-1", "order_id", "A-17 and BA-1"),
    ("card_733", "payment_id", "card_7334"),
    ("SEA", "airport", "available seats"),
    ("2024-05-20", "date", "May 20, 2023 or May 2 or 2024-05-21"),
    ("2024-05-20T15:30:00", "at", "May 20 at 9 am"),
    (True, "insured", "That is true."),
    ("", "note", "anything"),
    (101250, "amount", "[[101,250],[102,975]]"),
    (100250, "amount", "qty,price\n100,250"),
    ("meier@corp.com", "to", "anna.meier@corp.com or meier@corp.com.au"),
    ("annameier@corp.com", "to", "anna.meier@corp.com"),
    ("corp.com", "host", "mail.corp.com"),
    ("A-17", "order_id", "A-17-B"),
    (-50, "amount", "Credit $50"),
    (50, "amount", '{"balance": -50}'),
    (55, "cents", "Total: €55.00"),
    (55, "cents", '{"price_eur": 55}'),
    (4200, "amount_eur", '{"total_cents": 4200}'),
    (21, "amount", "on May 21, the 21st of June or 5月21日"),
    (3, "amount", "at 3 pm"),
]


@pytest.mark.parametrize(("value", "name", "text", "written"), FOUND)
def test_another_spelling_is_found(value, name, text, written):
    assert text[slice(*Wanted(value, name).find(Text(text)))] == written


@pytest.mark.parametrize(("value", "name", "text"), NOT_FOUND)
def test_a_part_of_something_else_is_not(value, name, text):
    assert Wanted(value, name).find(Text(text)) is None


@given(st.integers(0, 10**12), st.sampled_from(["{}", "{:,}", "${:,.2f}", "{}.0 EUR"]))
def test_a_number_is_found_in_each_format_and_its_neighbour_is_not(number, form):
    text = Text(f"The total is {form.format(number)}.")
    assert Wanted(number, "total").find(text)
    assert not Wanted(number + 1, "total").find(text)


@given(st.dates(), st.sampled_from(["%B %d, ", "%d %b ", "%m/%d/", "%d.%m."]))
def test_a_date_is_found_in_each_format(day, form):
    day = day.replace(year=2000 + 4 * (day.year % 20))
    assert Wanted(day.isoformat(), "day").find(Text(f"Book it for {day.strftime(form)}{day.year}, please."))


@given(
    st.one_of(st.text(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.none()),
    st.text(st.one_of(st.characters(), st.sampled_from("0123456789.,-/: $k²٣"))),
)
def test_any_value_can_be_looked_for_in_any_text(value, text):
    span = Wanted(value, "cents").find(Text(text))
    assert span is None or 0 <= span[0] < span[1] <= len(text)
    assert all(part.text in text for part in parts_of(text))


@pytest.mark.parametrize(
    ("value", "name", "text", "how"),
    [
        (55, "cents", "€55.00", "in whole units, and so a hundred times it"),
        (4200, "amount_eur", "total_cents: 4200", "in cents, and so a hundredth of it"),
        (-50, "amount", "$50", "the same but for its sign"),
    ],
)
def test_a_near_miss_is_named(value, name, text, how):
    assert Wanted(value, name).scaled(Text(text))[1] == how
