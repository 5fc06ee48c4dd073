"""Gives a provider's client a placeholder key, without which it cannot be built. The project never sees that key."""

import os
from typing import Any

from . import origins

_CLIENTS = (
    *("langchain", "openai", "anthropic", "google", "groq", "mistralai", "cohere", "fireworks", "together"),
    *("tavily", "exa_py", "voyageai", "pinecone", "xai_sdk", "cerebras", "crewai"),
)
_PLUMBING = ("os", "collections", "_collections_abc")


def install() -> None:
    kind: Any = type(os.environ)
    lookup = kind.__getitem__

    def getitem(environment: Any, name: Any) -> Any:
        try:
            return lookup(environment, name)
        except KeyError:
            if type(name) is str and name.endswith("_API_KEY") and not name.startswith(("LANGSMITH", "LANGCHAIN")):
                frame = origins.caller(_PLUMBING)
                if frame and origins.package_of(frame).startswith(_CLIENTS) and not origins.in_project(frame):
                    return "unused"
            raise

    kind.__getitem__ = getitem
