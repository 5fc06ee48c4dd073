"""What the API returns about a value in S3."""

from pydantic import Field

from agentdebug.web.schemas import Masked, Reply


class ObjectReply(Reply):
    """The `expected_` fields are what the thread's pointer says. The others are what S3 holds."""

    uri: str | Masked
    version_id: str | Masked | None
    expected_size: int | Masked | None
    expected_sha256: str | None
    checkpoint_id: str
    size: int | None
    size_matches: bool | None
    modified: str | None = Field(description="The Last-Modified header, as S3 sent it.")
    kind: str
    preview: str | None = Field(description="It is null for binary data, which cannot be masked.")
    preview_is_cut: bool
    sha256: str | None = Field(description="It is null unless `verify` was asked for and the pointer has a SHA-256.")
    sha256_matches: bool | None
