"""Counts tokens with a vocabulary that this machine has. Without one, the count is faked or estimated."""

import re
from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseLanguageModel

from ..sandbox import scopes
from ..sandbox.imports import after_import
from .subclasses import wrap_in_subclasses

FAKE, ESTIMATED = "token_count", "count tokens"
_PIECE = re.compile(r"(?s).{1,4}")


def install() -> None:
    after_import(r"tiktoken", _estimate_without_vocabulary)
    after_import(r"huggingface_hub\.constants", lambda module: setattr(module, "HF_HUB_OFFLINE", True))
    wrap_in_subclasses(BaseLanguageModel, ("get_num_tokens", "get_num_tokens_from_messages"), _counting)


def _faked() -> Any:
    return (attempt := scopes.attempt()) and attempt.answerer.fake(attempt, FAKE)


def _note_estimate() -> None:
    """Notes an estimate as a refusal, so that the result stands only where the recording shows no harm from it."""
    if (scope := scopes.active()) and ESTIMATED not in scope.blocked:
        scopes.note(ESTIMATED)


def _counting(count: Callable[..., Any]) -> Callable[..., Any]:
    def counted(model: Any, *arguments: Any, **options: Any) -> Any:
        if type(fake := _faked()) is int:
            return fake
        inner = scopes.stopping_at(scopes.NETWORK)
        try:
            with scopes.entered(inner):
                number = count(model, *arguments, **options)
            if not inner.blocked:
                return number
        except (scopes.Blocked, ImportError):  # the provider does the counting, or LangChain's tokenizer is missing
            given = next(iter((*arguments, *options.values())))
            parts = [given] if isinstance(given, str) else [getattr(message, "content", message) for message in given]
            number = sum(len(_PIECE.findall(str(part))) for part in parts)
        _note_estimate()
        return number

    return counted


class _Estimate:
    """Stands for an encoding, and takes every four characters for a token."""

    def __init__(self, name: str) -> None:
        self.name = name

    def encode(self, text: str, **_: Any) -> list[int]:
        if type(fake := _faked()) is int:
            return [0] * fake
        _note_estimate()
        return [int.from_bytes(b"\1" + piece.encode(errors="replace"), "big") for piece in _PIECE.findall(text)]

    def decode(self, tokens: list[int], **_: Any) -> str:
        return b"".join(token.to_bytes((token.bit_length() + 7) // 8, "big")[1:] for token in tokens).decode()

    def encode_batch(self, texts: list[str], **_: Any) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    encode_ordinary, encode_ordinary_batch = encode, encode_batch


def _estimate_without_vocabulary(tiktoken: Any) -> None:
    load, missing = tiktoken.registry.get_encoding, set()

    def get_encoding(encoding_name: str) -> Any:
        if encoding_name not in missing:
            try:
                with scopes.entered(scopes.stopping_at(scopes.NETWORK)):
                    return load(encoding_name)
            except scopes.Blocked:
                missing.add(encoding_name)
        return _Estimate(encoding_name)

    tiktoken.get_encoding = tiktoken.registry.get_encoding = tiktoken.model.get_encoding = get_encoding
