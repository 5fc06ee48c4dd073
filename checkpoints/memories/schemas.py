"""What the API returns about long-term memory."""

from datetime import datetime
from typing import Any

from pydantic import Field

from agentdebug.web.schemas import Reply


class MemoryNamespaceReply(Reply):
    namespace: str
    ref: str = Field(description="Pass this as `namespace`. It works even where the name is masked.")
    items: int


class MemoryReferenceReply(Reply):
    """Names an item in a request, even where its namespace or key is masked."""

    namespace: str
    key: str


class MemoryItemReply(Reply):
    namespace: str
    key: str
    ref: MemoryReferenceReply
    value: Any
    size: int | None = Field(description="In bytes. It is null if the Store holds no value for the item.")
    created_at: datetime | None
    updated_at: datetime | None
    expires_at: datetime | None


class MemoryItemListReply(Reply):
    items: list[MemoryItemReply]
    total: int
    next: int | None
