"""Handles embeddings. A local model runs, and a model at a provider is answered by a fake or a live call."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.embeddings import Embeddings

from ..sandbox import scopes
from .subclasses import wrap_in_subclasses

FAKE, EMBEDDED = "embeddings", "have a text embedded"
_METHODS = ("embed_query", "embed_documents", "aembed_query", "aembed_documents")


class Index:
    """Describes the vectors that the project got as it was imported."""

    fake: Any = None  # the vector to give it
    made_up = False  # so a real vector could not be compared with them


index = Index()


def install() -> None:
    wrap_in_subclasses(Embeddings, _METHODS, _embedding)


def _embedding(embed: Callable[..., Any]) -> Callable[..., Any]:
    def sync(model: Any, *arguments: Any, **options: Any) -> Any:
        if (vector := _faked()) is None:
            with _trying(model):
                return embed(model, *arguments, **options)
        return _vectors(next(iter((*arguments, *options.values()))), vector)

    async def asynchronous(model: Any, *arguments: Any, **options: Any) -> Any:
        if (vector := _faked()) is None:
            with _trying(model):
                return await embed(model, *arguments, **options)
        return _vectors(next(iter((*arguments, *options.values()))), vector)

    return asynchronous if inspect.iscoroutinefunction(embed) else sync


def _faked() -> Any:
    attempt = scopes.attempt()
    return attempt.answerer.fake(attempt, FAKE) if attempt else index.fake


@contextmanager
def _trying(model: Any) -> Iterator[None]:
    """Swallows the failure of the real method, if that came of reaching for the provider."""
    if getattr(model, "check_embedding_ctx_length", False):  # it would send tokens, which may be estimated
        model.check_embedding_ctx_length = False
    scope = scopes.stopping_at(scopes.NETWORK)
    try:
        with scopes.entered(scope):
            yield
    except BaseException:
        if not any(action.startswith((*scopes.NETWORK, EMBEDDED)) for action in scope.blocked):
            raise


def _vectors(given: Any, fake: Any) -> Any:
    """Returns fake or made-up vectors. Only an import gets made-up ones, as a node's findings would be made up too."""
    if fake is None and scopes.attempt():
        scopes.note(EMBEDDED)
        raise scopes.Blocked(EMBEDDED)
    index.made_up |= not scopes.attempt()
    texts = [given] if isinstance(given, str) else given
    vectors = [fake or [byte / 255 for byte in hashlib.sha256(ascii(text).encode()).digest()] for text in texts]
    return vectors[0] if isinstance(given, str) else vectors
