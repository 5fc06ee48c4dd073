"""Finds a value in a text, also where the text writes it another way, as "$1,200.00" does 1200."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeAlias

from checkpoints.history.separators import parted
from checkpoints.history.values import Value

Span: TypeAlias = tuple[int, int]

_ID_NAME = re.compile(r"(^|_)(ids?|numbers?|refs?|reference|sku|code)$|[a-z]Ids?$")
_NAMED_BY_NUMBER = re.compile(r"(^|_)(no|order|ticket|invoice|booking|account|customer|user|case)s?$")
_ID = re.compile(r"#?(?=.*\d)(?!\d{4}-\d\d)[A-Za-z0-9][\w-]{3,63}")
_AMOUNT_NAME = re.compile("amount|price|total|cents|cost|fee", re.IGNORECASE)
_CENTS_NAME = re.compile(r"(?<!per)(?<!re)(?:cents?|pence|minor(?:_units)?)(?![a-z])", re.IGNORECASE)
_WHOLE_UNITS = r"(?<![a-z])(?:usd|eur|gbp|chf|cad|aud|euros?|dollars?)"
_WHOLE_NAME, _WHOLE_BEFORE = re.compile(rf"{_WHOLE_UNITS}$"), re.compile(rf"_{_WHOLE_UNITS}\W{{1,5}}$")
_TIME_NAME = re.compile("day|date|month|year|hour|time", re.IGNORECASE)
_LIKE_AN_ID = re.compile(
    r"#?(?=.*\d)[A-Za-z][\w-]{2,63}|(?=.*[A-Za-z].*\d)(?!\d{4}-\d\d-)[\w-]{4,64}|\S+@\S+", re.ASCII
)
_ADDRESS = re.compile(r"[\w.+%-]+@[\w.-]+|(?:[\w-]+\.)+[a-z]{2,}", re.ASCII)  # of a mailbox, a host or a file
_CURRENCY = r"[$€£¥₹元円]|\b(?:usd|eur|gbp|chf|cad|aud|euros?|dollars?|pounds?)"
_MONEY_BEFORE, _MONEY_AFTER = re.compile(rf"(?:{_CURRENCY}) ?\Z"), re.compile(rf" ?(?:{_CURRENCY})")
_CENTS_BEFORE = re.compile(r"(?<!per)(?<!re)(?:cents|pence)\W{1,5}$")
_CENTS_AFTER = re.compile(r" ?(?:cents?|pence)\b")

# A figure with all that hangs on it, so that no part of an id, a date or a longer figure is taken for a number.
_FIGURE = re.compile(r"(?<!\d)(?:\d{1,3}(?:[ \u00a0\u202f']\d{3})+(?!\d)|\d+)(?:[.,]\d+)*")
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"  # of a script that puts spaces around its numbers
_GLUED_BEFORE = re.compile(rf"(?:{_LETTER}[-/]?|\d:)\Z")
_MINUS = re.compile(r"(?:(?<![\w)%-])[-\u2212][$€£¥₹]?|\b(?:minus|negative) [$€£¥₹]?)\Z")
_MULTIPLES = {"千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_HOUR_AFTER = re.compile(r" ?(?:[ap]\.?m\b|o'clock)")
_GLUED_AFTER = re.compile(r"[-/:]\d|_|[a-z]{4}|[a-z]+\d|-[a-z]*\d")
_RANGE = re.compile(r"(?<![\w/:-])(\d{1,4})-(\d{1,4})(?![\w/:-])")
_GROUPED = {
    ",": re.compile(r"[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d+)?"),
    ".": re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?"),
}
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,29})(?:\.\d{1,20})?")
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {
    **{word: n for n, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())},
    **{word: 20 + 10 * n for n, word in enumerate(_TENS.split())},
}
_NUMBER_WORD = "|".join(sorted(_WORD_VALUES, key=len, reverse=True))
_IN_WORDS = re.compile(rf"\b(?:{_NUMBER_WORD})(?:[ -](?:and )?(?:{_NUMBER_WORD}|hundred|thousand))*\b")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t(?:ember)?)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_MONTH_NEAR = re.compile(rf"\b{_MONTH}|月")
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r"(?:,? (?P<year>\d{4})\b)?"
_DATES = [
    re.compile(r"(?<!\d)(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)(?!\d)"),
    re.compile(r"(?<![\d./-])(?P<day>\d\d?)([-/.])(?P<month>\d\d?)\2(?P<year>\d{4}|\d\d)(?![\d/-]|\.\d)"),
    re.compile(r"(?<![\d./-])(?P<month>\d\d?)([-/])(?P<day>\d\d?)\2(?P<year>\d{4}|\d\d)(?![\d/-])"),
    re.compile(rf"\b{_MONTH} (?:the )?{_DAY}{_YEAR}"),
    re.compile(rf"\b{_MONTH} \d\d?(?:st|nd|rd|th)?(?: ?[-–] ?|,? (?:and|or|to) (?:the )?){_DAY}{_YEAR}"),
    re.compile(rf"\b{_DAY}\.?[ -](?:of )?{_MONTH}{_YEAR}"),
    re.compile(r"(?:(?P<year>\d{4})年)?(?P<month>\d\d?)月(?P<day>\d\d?)[日号]"),
]
_TIME = re.compile(r"(?<![\d:])(\d\d?)(?::(\d\d)(?::\d\d)?(?: ?([ap])\.?m\b)?| ?([ap])\.?m\b)")
_AFTER_A_DATE = re.compile(r"(?:[t ]\d\d:\d\d[\d:.]*(?:z|[+-]\d\d:?\d\d)?)?")
_PARTS = re.compile(r"[^\W\d_]+|\d+")
_MAX_PARTS = 12
_COMPOSED = re.compile(r"[\s/=+*(]")
_SUM, _TERM = re.compile(r"[\d\s.+*/()%-]+"), re.compile(r"\d+(?:\.\d+)?")
_PARTICULAR = re.compile(r"(?<![\w-])(?=[\w-]{0,63}\d)\w+(?:-\w+|[.,]\d+)*")
_COMPOSED_CHARACTERS = 5_000


def kind_of(name: str, value: Value) -> str:
    """Returns "id" or "amount" for an argument that a model should never make up, and otherwise ""."""
    if type(value) in (int, float) and abs(value) > 1 and _AMOUNT_NAME.search(name):
        return "amount"
    return "id" if type(value) in (str, int) and _ID_NAME.search(name) and _ID.fullmatch(str(value)) else ""


def is_id(name: str, value: Value) -> bool:
    """Tells whether a value names one thing, by its own form or by the name that it stands under."""
    if type(value) not in (str, int):
        return False
    return bool(_ID_NAME.search(name) or _NAMED_BY_NUMBER.search(name) or _LIKE_AN_ID.fullmatch(str(value)))


class Part(NamedTuple):
    """An id, a date or a figure inside a text."""

    text: str
    is_id: bool
    is_needed: bool  # without an origin for it, the text has none


def parts_of(text: str) -> list[Part]:
    """Returns the particulars of a text that was put together, such as a sum, a query or a note. A word has none."""
    if not _COMPOSED.search(text.strip()) or Wanted(text).is_one_value:
        return []
    is_sum = bool(_SUM.fullmatch(text))  # prose may hold figures that were worked out, but a sum needs every term
    found = []
    for word in dict.fromkeys((_TERM if is_sum else _PARTICULAR).findall(text[:_COMPOSED_CHARACTERS])):
        is_id = bool(_ID.fullmatch(word) and re.search("^[A-Za-z]|[A-Za-z].*\\d", word))
        if len(word) > 1:  # a single digit could come from anywhere
            found.append(Part(word, is_id, is_id or is_sum))
    return found[:_MAX_PARTS]


class _Date(NamedTuple):
    year: int | None
    month: int
    day: int


class Text:
    """A text to look in. `name` is the key that it stands under. Its numbers and dates are listed on first use."""

    def __init__(self, text: str, name: str = "") -> None:
        self.text, self.name = text, name
        # Spans must fit the text, and one letter gets longer in lower case.
        self.lower = text.replace("İ", "i").lower()

    @cached_property
    def numbers(self) -> dict[Decimal, list[Span]]:
        found: dict[Decimal, list[Span]] = {}
        for number, span in _numbers_in(parted(self.lower)):
            found.setdefault(number, []).append(span)
        return found

    @cached_property
    def dates(self) -> list[tuple[_Date, Span]]:
        return [(_date_of(found), found.span()) for pattern in _DATES for found in pattern.finditer(self.lower)]

    @cached_property
    def times(self) -> set[tuple[int, int]]:
        halves = ((int(hour), int(minute or 0), half or bare) for hour, minute, half, bare in _TIME.findall(self.lower))
        return {(hour % 12 + 12 * (half == "p") if half else hour, minute) for hour, minute, half in halves}

    def is_money(self, span: Span, *, surely: bool = False) -> bool:
        """Tells whether the number there is written as whole units of a currency, as in "42.00" or "€42".

        "42.0" may be, but not `surely`: it is also how a float of cents is printed.
        """
        before, figure = self.lower[max(0, span[0] - 14) : span[0]], self.lower[slice(*span)]
        marked = _MONEY_BEFORE.search(before) or _MONEY_AFTER.match(self.lower, span[1])
        named = _WHOLE_BEFORE.search(before) or _names_whole_units(self.name)
        has_decimals = re.search(r"[.,]\d\d$" if surely else r"[.,]\d\d?$", figure)
        return bool(marked or named or has_decimals) and not self.is_cents(span)

    def is_in_a_date(self, span: Span) -> bool:
        """Tells whether the number there is a day, a year or an hour."""
        if _HOUR_AFTER.match(self.lower, span[1]):
            return True
        near = span[1] - span[0] <= 4 and _MONTH_NEAR.search(self.lower, max(0, span[0] - 25), span[1] + 20)
        return bool(near) and any(start <= span[0] < end for _, (start, end) in self.dates) and not self.is_money(span)

    def is_cents(self, span: Span) -> bool:
        before = self.lower[max(0, span[0] - 14) : span[0]]
        return bool(
            _CENTS_NAME.search(self.name) or _CENTS_BEFORE.search(before) or _CENTS_AFTER.match(self.lower, span[1])
        )


def _names_whole_units(name: str) -> bool:
    return bool(_WHOLE_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())) and not _CENTS_NAME.search(name)


def _date_of(found: re.Match[str]) -> _Date:
    year, month = found["year"] and int(found["year"]), found["month"]
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
    return _Date(year + 2000 * (year < 100) if year else None, number, int(found["day"]))


def _numbers_in(text: str) -> Iterator[tuple[Decimal, Span]]:
    for found in _FIGURE.finditer(text):
        start, end = found.span()
        before = text[max(0, start - 9) : start]
        if _GLUED_BEFORE.search(before[-2:]) and not _MONEY_BEFORE.search(before):
            continue
        if end - start <= 60 and not _GLUED_AFTER.match(text, end):
            times = 1000 if text[end : end + 2].rstrip(" .,") == "k" else _MULTIPLES.get(text[end : end + 1], 1)
            for sign in _signs(text, start):
                numbers = (number if times == 1 else number * times for number in _readings(found[0]))
                yield from ((number if sign > 0 else number.copy_negate(), (start, end)) for number in numbers)
    for found in _RANGE.finditer(text) if "-" in text else ():
        yield from ((Decimal(found[side]), found.span(side)) for side in (1, 2))
    for found in _IN_WORDS.finditer(text):
        yield from ((Decimal(sign * _from_words(found[0])), found.span()) for sign in _signs(text, found.start()))


def _signs(text: str, start: int) -> tuple[int, ...]:
    """Returns the signs that the number there may have. In "10 -20", the dash may be a minus or part a range."""
    if not (minus := _MINUS.search(text, max(0, start - 10), start)):
        return (1,)
    return (1, -1) if re.search(r"\d $", text[max(0, minus.start() - 2) : minus.start()]) else (-1,)


def _readings(figure: str) -> list[Decimal]:
    """Returns what a figure may mean. "1.200" has two meanings, and "7,8,9" is a list."""
    if figure.isdecimal():
        return [Decimal(figure)]
    whole = re.sub(r"[^\d.,]", "", figure)
    found = [whole] if _PLAIN.fullmatch(whole) else []
    if _GROUPED[","].fullmatch(whole):
        found.append(whole.replace(",", ""))
    elif _GROUPED["."].fullmatch(whole):
        found.append(whole.replace(".", "").replace(",", "."))
    elif re.fullmatch(r"\d+,\d\d?", whole):
        found.append(whole.replace(",", "."))
    elif "," in whole:
        found += filter(_PLAIN.fullmatch, whole.split(","))
    # A space may part two numbers as well.
    return [Decimal(number) for number in (*found, *filter(_PLAIN.fullmatch, figure.split(" ") * (" " in figure)))]


def _from_words(words: str) -> int:
    total = group = 0
    for word in re.split("[ -]", words):
        if word == "thousand":
            total, group = total + 1000 * group, 0
        else:
            group = 100 * group if word == "hundred" else group + _WORD_VALUES.get(word, 0)
    return total + group


class Wanted:
    """A value to look for. `name` is the argument or key that it stands under."""

    def __init__(self, value: Value, name: str = "") -> None:
        self._name, self._is_flag = name, value is None or type(value) is bool
        self._lower = Text(str(value) if type(value) is not dict else "").lower.strip()
        figure = self._lower.lstrip("$€£")
        is_figure = type(value) in (int, float) or _PLAIN.fullmatch(figure) or _GROUPED[","].fullmatch(figure)
        self._number = Decimal(figure.replace(",", "")) if is_figure else None
        self._may_be_in_an_id, self._is_of_time = bool(_ID_NAME.search(name)), bool(_TIME_NAME.search(name))
        self._is_cents, self._is_whole = bool(_CENTS_NAME.search(name)), _names_whole_units(name)

    @property
    def is_one_value(self) -> bool:
        return self._number is not None or self._date is not None

    @cached_property
    def _date(self) -> _Date | None:
        if len(self._lower) > 40:
            return None
        whole = (
            date
            for date, (start, end) in Text(self._lower).dates
            if start == 0 and _AFTER_A_DATE.fullmatch(self._lower, end)
        )
        return next(whole, None)

    @cached_property
    def _times(self) -> set[tuple[int, int]]:
        """Returns the time of day that goes with the date. Midnight stands for none."""
        clock = re.search(r"[t ](\d\d):(\d\d)", self._lower)
        return {(int(clock[1]), int(clock[2]))} - {(0, 0)} if clock else set()

    @cached_property
    def _parts(self) -> list[str]:
        return _PARTS.findall(self._lower[:1000])

    @cached_property
    def _longest(self) -> str:
        return max(self._parts, key=len, default=self._lower)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches the whole words of a short value with any marks between them, and a long value as it is."""
        if _ADDRESS.fullmatch(self._lower):  # one mark more or less, and it is someone else's
            return re.compile(rf"(?<![a-z0-9_+%-])(?<![a-z0-9]\.){re.escape(self._lower)}(?![a-z0-9_@]|[.-][a-z0-9])")
        loosely = 0 < len(self._parts) <= _MAX_PARTS and self._number is None and len(self._lower) <= 200
        body = r"[\W_]{0,2}".join(self._parts) if loosely else re.escape(self._lower)
        if _LIKE_AN_ID.fullmatch(self._lower):  # "A-17-B" is another id, but "A-17,450" is a row
            return re.compile(rf"(?<![a-z0-9_]){body}(?![a-z0-9_]|[.-]\d|-[a-z]{{1,2}}\b|-[a-z]+\d)")
        return re.compile(rf"(?<![a-z0-9_])(?<!\d[.,]){body}(?![a-z0-9_]|[.,-]\d)")

    def find(self, text: Text) -> Span | None:
        """Returns where the text has the value, or None."""
        if self._is_flag:  # it could come from anywhere, so only its own name ties it to a place
            return self._flag_in(text)
        if self._number is not None:
            equal = (span for span in text.numbers.get(self._number, ()) if self._means_the_same(text, span))
            spans = list(islice(equal, 1)) or self._in_other_units(text, self._number)
            if spans or not self._may_be_in_an_id:
                return spans[0] if spans else None
        elif (date := self._date) and (span := self._date_in(text, date)):
            return span
        found = self._lower and self._longest in text.lower and self._pattern.search(text.lower)
        return found.span() if found else None

    def _means_the_same(self, text: Text, span: Span) -> bool:
        """Tells whether an equal number is the same thing. 55 cents are not €55, and an amount is not a day."""
        return not self._in_another_unit(text, span) and (self._is_of_time or not text.is_in_a_date(span))

    def _in_another_unit(self, text: Text, span: Span) -> str:
        """Says how much an equal number there is worth, if it is in cents and ours is not, or the other way round."""
        if self._number and self._is_cents and text.is_money(span, surely=True):
            return "in whole units, and so a hundred times it"
        return "in cents, and so a hundredth of it" if self._number and self._is_whole and text.is_cents(span) else ""

    def _flag_in(self, text: Text) -> Span | None:
        word = "(?:none|null)" if self._lower == "none" else self._lower
        if text.name == self._name:
            found = re.fullmatch(word, text.lower)
        else:
            found = re.search(rf"\b{re.escape(self._name.lower())}[\"']?\s?[:=]\s?{word}\b", text.lower)
        return found.span() if found and self._name else None

    def _in_other_units(self, text: Text, number: Decimal) -> list[Span]:
        """Finds 4200 cents as "42.00", or 42 as "4200 cents". A bare 42 does not say that it is in whole units."""
        if self._is_cents:
            return list(filter(text.is_money, text.numbers.get(number / 100, ()))) if number else []
        return list(filter(text.is_cents, text.numbers.get(number * 100, ()))) if number else []

    def _date_in(self, text: Text, wanted: _Date) -> Span | None:
        for date, span in text.dates:
            same_year = date.year == wanted.year or None in (date.year, wanted.year)
            if date[1:] == wanted[1:] and same_year and self._times <= text.times:
                return span
        return None

    def scaled(self, text: Text) -> tuple[Span, str] | None:
        """Returns where the text has this number but for its unit, a factor of a hundred or its sign, and which."""
        if not self._number:
            return None
        for span in text.numbers.get(self._number, ()):
            if how := self._in_another_unit(text, span):
                return span, how
        for other, how in (
            (self._number / 100, "a hundredth of it"),
            (self._number * 100, "a hundred times it"),
            (-self._number, "the same but for its sign"),
        ):
            if found := next((span for span in text.numbers.get(other, ()) if not text.is_in_a_date(span)), None):
                return found, how
        return None
