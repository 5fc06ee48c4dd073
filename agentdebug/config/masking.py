from msgspec import Struct


class MaskingConfig(Struct):
    keys: list[str] = []
    patterns: list[str] = []
