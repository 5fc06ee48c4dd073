"""Defines the schemas that the routes of the JSON API share."""

import json
from typing import Annotated, Any, Literal, TypeAlias

from ninja import Schema
from pydantic import ConfigDict, Field, field_validator

Limit = Annotated[int, Field(ge=1, le=1000)]
Offset = Annotated[int, Field(ge=0, lt=2**62)]
# If `[masking] keys` names a key of a reply, its value is `{"$masked": true}`.
Masked: TypeAlias = dict[Literal["$masked"], Literal[True]]
MaskedText: TypeAlias = str | Masked


class Body(Schema):
    """This is the base of every request's body. An unknown key is an error, so a misspelt option is noticed."""

    model_config = ConfigDict(extra="forbid")

    @field_validator("*")
    @classmethod
    def _is_json(cls, value: Any) -> Any:
        """Refuses NaN, infinity and lone surrogates, which Python's parser accepts but no database or runner does."""
        try:
            json.dumps(value, ensure_ascii=False, allow_nan=False, default=repr).encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a character, a lone surrogate") from None
        except ValueError:
            raise ValueError('write NaN and infinity as {"$float": "nan"} and {"$float": "inf"}') from None
        return value


class Reply(Schema):
    """This is the base of every reply. A key that the schema lacks is an error, so no key is dropped unnoticed."""

    model_config = ConfigDict(extra="forbid")


class Approval(Body):
    digest: str


class Rejection(Body):
    note: str = ""
