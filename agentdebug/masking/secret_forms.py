"""Finds secrets in text, by the name that they are given or by the form that their issuer gives them."""

import re
from collections.abc import Iterator
from functools import lru_cache

from agentdebug.masking.near_clues import NearClues

MASKED_TEXT = "[masked]"

NAMES = (
    r"pass(?:word|wd|phrase|code)|(?:db|smtp|user|admin|root|redis)_pass|pwd|secret|token|jwt|authorization"
    r"|(?:api|access|private|secret|signing|encryption|aes|auth|subscription|master|account|app|hmac|ssh)[_ -]?key"
    r"|credentials?|cookie|mnemonic|(?:seed|recovery)[_ -]?phrase|(?<![a-z])(?:pin(?:[_ -]?code)?|t?otp)"
    r"|cvv|cvc|security[_ -]?code|(?:card|cc|social[_ -]?security)[_ -]?number|ssn"
)
# Every name holds one of these words. Looking for a word is many times quicker than trying a pattern.
NAME_CLUES = (
    *("pass", "pwd", "secret", "token", "jwt", "key", "authorization", "credential", "cookie", "mnemonic", "phrase"),
    *("pin", "otp", "cvv", "cvc", "security", "number", "ssn"),
)

_QUOTE = r"""\\{0,3}["']"""
_QUOTED = r"""\\+"([^"\\]+)|"((?:[^"\\]|\\.)+)|\\?'([^']+?)(?=\\?'|\Z)"""
_VALUE = rf"""(?:{_QUOTED}|(?!bearer |basic )([^\s"'\\,;&<>)\]}}\[{{]{{3,}}))"""
ASSIGNED = rf"(?:{_QUOTE}\]?|\*\*)?[ \t]{{0,40}}(?::=|=>|[:=](?:\*\*)?)\s?[ \t]{{0,40}}(?:b(?=\\?['\"]))?{_VALUE}"
_NAMED = rf"[\w-]{{0,60}}?(?:{NAMES})"
_SCHEMES = "token|apikey|api-key|key|bot|ssws|splunk|geniekey|negotiate|ntlm|dpop|bearer|basic"
_COOKIE = r"""[\w.%$-]+=[^\s;"'\\]*"""

# The last group that matches is what gets hidden. Each pattern is tried only on text that holds one of its clues.
_BY_NAME = [
    (("authorization",), rf"(?i)authorization{_QUOTE}?\s*[:=]\s*{_QUOTE}?(?:{_SCHEMES}) +([^\s\"'\\,;]{{6,}})"),
    (("authorization",), r"(?i)authorization\s*[:=]\s*(?:digest|oauth|aws4-hmac-sha256|signature) +(\w+=[^\n]+)"),
    (("cookie",), rf"(?i)cookie\s*:\s*({_COOKIE}(?:; ?{_COOKIE})*)"),
    # As in a list of variables: a name, then its value.
    (
        ("value",),
        rf"(?i)(?:name|key){_QUOTE}?\s*[:=]\s*{_QUOTE}?{_NAMED}{_QUOTE}?(?:[\s,]|\\n){{1,80}}{_QUOTE}?value{ASSIGNED}",
    ),
    (NAME_CLUES, rf"(?i)(?<![\w\]])[\[(]b?{_QUOTE}{_NAMED}{_QUOTE}, ?b?(?:{_QUOTED})(?={_QUOTE}[\])])"),
    (("</",), rf"(?i)<[\w:]{{0,60}}?(?:{NAMES})>([^<]{{3,}})</"),
    (("--",), rf"(?i)(?<![\w-])--{_NAMED} +(?![-<$])(?:{_QUOTED}|([^\s\"'\\]*[\d@#%!][^\s\"'\\]*))"),
    (
        ("password is", "passcode is", "pin is", "cvv is", "code is"),
        r"(?i)\b(?:pass(?:word|code)|pin|cvv|security code) is:? "
        r"""["'`]?((?=[^\s"'`]*[\d@#$%])[^\s"'`,]{2,}[^\s"'`,.])""",
    ),
]
_BY_FORM = [
    (
        ("-----begin",),
        r"(-----BEGIN [A-Z\d ]*PRIVATE KEY[A-Z ]*-----[\s\S]*?(?:-----END [A-Z\d ]*PRIVATE KEY[A-Z ]*-----|\Z))",
    ),
    (
        ("sk-", "k_live_", "k_test_", "whsec_"),
        r"(?:\b|(?<=\\n))(sk-[\w-]{12,}|[sr]k_(?:live|test)_\w{6,}|whsec_\w{12,})",
    ),
    (("ghp_", "gho_", "ghs_", "ghu_", "glpat-", "xox"), r"\b((?:gh[posu]_|glpat-)[\w-]{16,}|xox[abeoprs]-[\w-]{10,})"),
    (("eyj",), r"(?:(?<![\w-])|(?<=\\n))(eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?)"),
    (("bearer", "basic"), r"\b(?:[Bb]earer|Basic) +((?=[\w.~+/=-]{0,80}[\d=_])[\w.~+/=-]{8,})"),
    # pydantic quotes what it refused, with the field's name a line above or, in a long value, cut out.
    (("input_value=",), r"input_value=((?:(?!input_value=)[^\n]){0,60}?\.\.\.[^\n]{0,60}?), input_type="),
    (("input_value=",), rf"(?i)(?:{NAMES})(?:\n|\\n)[^\n]{{0,200}}?input_value=([^\n]{{1,80}}?), input_type="),
    (("://",), r"://[^\s/:@]*:([^\s/]+)@"),
    (("curl",), r"""\bcurl\b[^\n]{0,300}? (?:-u|--user)[ =]?["']?[^\s:"']*:([^\s"'\\]+)"""),
    (("sig=", "signature="), r"(?i)[?&;](?:sig|(?:x-amz-|x-goog-)?signature)=([\w%+/=-]{20,})"),
    (
        ("hooks.slack.com", "/api/webhooks/", "/webhookb2/"),
        r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|office\.com/webhookb2)/([\w/@+-]{20,})",
    ),
    ((":aa",), r"(?<!\d)\d{8,10}:(AA[\w-]{32,})"),  # a Telegram bot
]
_FORMS = [(clues, re.compile(pattern)) for clues, pattern in _BY_FORM]
ASSIGNMENT = NearClues(rf"(?i)(?:{NAMES}){ASSIGNED}", NAME_CLUES)
_NAMINGS: list[tuple[tuple[str, ...], re.Pattern[str] | NearClues]] = [
    *((clues, re.compile(pattern)) for clues, pattern in _BY_NAME),
    (NAME_CLUES, ASSIGNMENT),
]
_CLUES = tuple({clue for clues, _ in (*_FORMS, *_NAMINGS) for clue in clues})

# What issuers put at the start of their keys, so that scanners can find them.
_PREFIXES = """
    gsk_ xai- pplx- r8_ tvly- pcsk_ nvapi- lsv2_ hf_ api_org_ ABSK bedrock-api-key- adb_ AIza ya29. GOCSPX- LTAI
    ghr_ github_pat_ glcbt- gldt- glffct- glft- glimt- glagent- gloas- glptt- glrt- glsoat- GR1348941 ATATT3 sgp_
    npm_ pypi- rubygems_ CLOJARS_ AKCp dckr_pat_ dop_v1_ doo_v1_ dor_v1_ HRKU- fo1_ fm2_ sha256~ pul- pnu_ dp.pt.
    dp.st. hvs. hvb. ops_eyJ AGE-SECRET-KEY- glc_ glsa_ eyJrIjoi sntrys_ sntryu_ dt0c01. NRAK- PMAK- pscale_ sbp_
    sb_secret_ xapp- SG. xkeysib- lin_api_ ntn_ figd_ rdme_ shpat_ shpca_ shppa_ shpss_ sq0atp- sq0csp- EAAA EAAC
    EAAM sk_prod_ rk_prod_ FLWSECK duffel_test_ duffel_live_ shippo_test_ shippo_live_ EZAK EZTK access-sandbox-
    access-production- p8e-
""".split()  # noqa: SIM905
_ISSUED = re.compile(
    rf"(?<![A-Za-z\d])(?:(?:{'|'.join(map(re.escape, _PREFIXES))})(?P<body>[\w+/=.-]{{15,}}[\w=-])"
    r"|(?:AKIA|ASIA|ABIA|ACCA)[A-Z\d]{16}\b|(?:SK|dapi|key-)[\da-f]{32}\b|[\da-f]{32}-us\d\d?\b"
    r"|pat[A-Za-z\d]{14}\.[\da-f]{64}|[A-Za-z\d]{14}\.atlasv1\.[\w=-]{60,}|[\w~.]{3}\dQ~[\w~.-]{31,34})"
)
_LONG_WORD = re.compile(r"(?:(?<![\w+/=~.\\-])|(?<=\\n)|(?<=\\))[\w+/=~.-]{20,}")
# A name such as npm_config_registry has neither a long stretch with a digit, nor one with both cases.
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{12}|(?:[a-z]+[A-Z]+){3}")

_CARD = re.compile(
    r"[2-6]\d{3}(?<![\w-]\d{4})(?<!\d\.\d{4})([ \xa0-]?)"
    r"(?:\d{4}\1\d{4}\1\d{4}(?:\1\d{3})?|\d{6}\1\d{4,5}|\d{4}\1\d{4}\1\d{2,3})(?![\w-]|\.\d)"
)
_CARD_RANGES = re.compile(r"(?:[3-6]\d|2[2-7])\d{14}|3[47]\d{13}|3[068]\d{12}|[46]\d{18}")
_NO_VALUE = ("None", "null", "true", "false", "True", "False", MASKED_TEXT)


def without_secrets(text: str) -> str:
    """Returns the text with the secrets masked that are known by their name or their form."""
    return _without_secrets_short(text) if len(text) < 32 else _without_secrets(text)


def _without_secrets(text: str) -> str:
    holds = text.lower().__contains__
    if found := set(filter(holds, _CLUES)):
        for clues, pattern in (*_FORMS, *_NAMINGS):
            if not found.isdisjoint(clues):
                text = pattern.sub(blank, text)
    text = _LONG_WORD.sub(lambda word: _ISSUED.sub(_blank_issued, word[0]), text)
    return _CARD.sub(_blank_card, text)


_without_secrets_short = lru_cache(maxsize=4096)(_without_secrets)  # keys and names, which repeat


def named_in(text: str) -> list[str]:
    """Returns the values that the text assigns to a secret's name, as in `password = "hunter2"`."""
    holds = text.lower().__contains__
    return [value for clues, pattern in _NAMINGS if any(map(holds, clues)) for value in values_of(pattern, text)]


def values_of(naming: re.Pattern[str] | NearClues, text: str) -> Iterator[str]:
    """Yields the values that a pattern finds in the text, except unquoted short words and variables.

    Text is loose with names: neither `token: expired` nor `$token = $input` says anything secret.
    """
    for found in naming.finditer(text):
        value, start = found[found.lastindex or 0], found.start(found.lastindex or 0)
        if text[start - 1 : start] in ("'", '"', ">") or not re.fullmatch(r"[A-Za-z_]{1,11}|\$[A-Za-z_]+", value):
            yield value


def blank(found: re.Match[str]) -> str:
    """Returns the match with its last group masked, unless that holds no value, as with `None`."""
    start, end = (position - found.start() for position in found.span(found.lastindex or 0))
    if found[found.lastindex or 0] in _NO_VALUE:
        return found[0]
    return found[0][:start] + MASKED_TEXT + found[0][end:]


def _blank_issued(found: re.Match[str]) -> str:
    return MASKED_TEXT if not found["body"] or _RANDOM.search(found["body"][:200]) else found[0]


def _blank_card(found: re.Match[str]) -> str:
    """Masks a match that is a card's number. Three digits after the sixteen may be part of it, or its code."""
    digits = re.sub(r"\D", "", found[0])
    return MASKED_TEXT if is_card(digits) or (found[1] and len(digits) == 19 and is_card(digits[:16])) else found[0]


def is_card(digits: str) -> bool:
    """Returns whether a card network has numbers of this range and length, and the check digit is right."""
    if not _CARD_RANGES.fullmatch(digits):
        return False
    backwards = [int(digit) for digit in reversed(digits)]
    return (sum(backwards[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in backwards[1::2])) % 10 == 0
