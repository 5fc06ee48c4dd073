from msgspec import Struct


class WhyConfig(Struct, kw_only=True):
    """The table [sources.NAME.why]: which threads a thread is compared with, and which of their calls."""

    same: str = ""  # the metadata that threads of one kind share
    good: str = ""  # the metadata of a good thread, as name=value
    effects: list[str] = []  # patterns for the names of tools that change something
