"""Every page and API operation, with a request that gets as far as its rule."""

import re
from dataclasses import dataclass, field

from django.urls import URLResolver, get_resolver

from agentdebug.api import api

_SAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "object": {}, "array": []}


@dataclass
class Route:
    method: str
    pattern: str
    right: str | None
    query: dict = field(default_factory=dict)
    body: dict = field(default_factory=dict)

    def path(self, **given):
        named = {"source": "default", **given}
        return re.sub(
            r"<(?:\w+:)?(\w+)>|\{(\w+)\}", lambda found: str(named.get(found[1] or found[2], 1)), self.pattern
        )


def _pages(patterns, prefix):
    for pattern in patterns:
        path = prefix + str(pattern.pattern)
        if isinstance(pattern, URLResolver):
            yield from () if path == "/api/v1/" else _pages(pattern.url_patterns, path)
        else:
            yield from (Route(method, path, getattr(pattern.callback, "role", None)) for method in ("get", "post"))


def _sample(name, schema):
    return "default" if name == "source" else next(iter(schema.get("enum", ())), _SAMPLES[schema.get("type", "string")])


def routes():
    yield from _pages(get_resolver().url_patterns, "/")
    document = api.get_openapi_schema(path_prefix="/api/v1/")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            needed = [p for p in operation["parameters"] if p["in"] == "query" and p["required"]]
            route = Route(
                method, path, operation["x-right"], {p["name"]: _sample(p["name"], p["schema"]) for p in needed}
            )
            if content := operation.get("requestBody"):
                reference = content["content"]["application/json"]["schema"].get("$ref", "")
                schema = document["components"]["schemas"].get(reference.rpartition("/")[2], {})
                route.body = {name: _sample(name, schema["properties"][name]) for name in schema.get("required", ())}
            yield route
