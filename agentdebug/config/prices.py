from typing import Annotated

from msgspec import Meta, Struct

Dollars = Annotated[float, Meta(ge=0, le=10**6)]


class PriceConfig(Struct):
    """The table [prices."MODEL"]: what a million tokens of a model cost, in US dollars."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None  # by default, the price of input
    cache_write: Dollars | None = None
