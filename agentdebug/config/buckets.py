from msgspec import Struct


class BucketConfig(Struct, kw_only=True):
    """An S3 bucket that pointers in state may name."""
