from typing import Literal

from msgspec import Struct


class BucketConfig(Struct, kw_only=True):
    """The table [buckets.NAME]: an S3 bucket that pointers in a thread's state may name.

    Nothing is taken from AWS's own files or variables.
    """

    endpoint: str | None = None  # default: Amazon's, for the region
    region: str = "us-east-1"
    access_key_id: str | None = None  # without keys, requests are anonymous
    secret_access_key: str | None = None
    session_token: str | None = None
    addressing: Literal["path", "virtual"] = "path"
    prefixes: list[str] = []  # if any, keys must start with one
    sources: list[str] = []  # if any, only their threads may point here

    def __post_init__(self) -> None:
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise ValueError("give both access_key_id and secret_access_key, or neither")
