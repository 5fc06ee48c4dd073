"""Looking only near the clues finds what the pattern finds."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from agentdebug.masking.secret_forms import ASSIGNMENT, blank

NAMES = (
    "password PassPhrase smtp_pass subscription_key API-KEY credentials recovery_phrase pin_code totp spin token"
    " social_security_number security-code authorization pa\u017f\u017fword p\u0130n p\u0131n to\u212aen"
)
GAPS = ["", " ", " " * 40, '\\\\\\"]', "**", '"', "'", "\n", "\u0130" * 30]
SIGNS = [":", "=", ":=", "=>", ":**", ""]
VALUES = ["hunter2", '"two words', "'a: b'", "None", "x" * 90, "", "b'k'"]
PARTS = st.tuples(*map(st.sampled_from, (NAMES.split(), GAPS, GAPS, SIGNS, GAPS, VALUES, GAPS))).map("".join)


@settings(max_examples=150)
@given(st.lists(PARTS, max_size=4).map("".join))
@example('social_security_number\\\\\\"]' + " " * 40 + ": 123-45")
@example('subscription_key: abc security number\\\\\\"]' + " " * 40 + "= abc")
def test_it_finds_the_same(text):
    plain = ASSIGNMENT.pattern
    assert [found.regs for found in ASSIGNMENT.finditer(text)] == [found.regs for found in plain.finditer(text)]
    assert ASSIGNMENT.sub(blank, text) == plain.sub(blank, text)
