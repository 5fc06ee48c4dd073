"""Builds the API's OpenAPI document, with each route's errors and the right that the route needs."""

from typing import Any

from django.urls import reverse
from ninja import NinjaAPI
from ninja.constants import NOT_SET
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation

_ERRORS = {
    400: "What was sent cannot be used.",
    401: "The token is missing, revoked or expired.",
    403: "The token's user lacks the right. The denial is audited.",
    404: "There is no such source, thread or record.",
    409: "Things have moved on or are not ready, or the source cannot do this.",
    422: "A parameter or the body does not fit its schema.",
    503: "A database did not answer. Try again.",
}
_ERROR = {
    "type": "object",
    "required": ["detail"],
    "properties": {"detail": {"type": "string", "description": "A sentence that names the cause."}},
}


class DescribedApi(NinjaAPI):
    def add_router(self, prefix: str, router: Any, **options: Any) -> None:
        for view in router.path_operations.values():
            for operation in view.operations:
                _describe(operation)
        super().add_router(prefix, router, **options)

    def get_root_path(self, path_params: dict[str, Any]) -> str:
        """Returns the API's path prefix. Ninja would take it from its own root page, which is not served."""
        return reverse(f"{self.urls_namespace}:openapi-json").removesuffix("openapi.json")

    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        document = super().get_openapi_schema(**options)
        content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
        document["components"]["schemas"]["Error"] = _ERROR
        document["components"]["responses"] = {
            str(status): {"description": meaning, "content": content} for status, meaning in _ERRORS.items()
        }
        errors = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS}
        for methods in document["paths"].values():
            for operation in methods.values():
                operation["responses"] = {**errors, **operation["responses"]}
        return document


def _describe(operation: Operation) -> None:
    extra: dict[str, Any] = {"x-right": getattr(operation.view_func, "role", None)}
    if operation.response_models.get(200) is NOT_SET:
        extra["responses"] = {200: {"content": {"*/*": {"schema": {}}}}}  # a route without a schema is a download
    operation.openapi_extra = {**extra, **(operation.openapi_extra or {})}
