"""The OpenAPI document, made from the routes and the types that check their bodies."""

import inspect
from collections.abc import Sequence

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

import headway
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.openai.batches import BatchBody, BatchesQuery, FilesQuery, UploadFields
from headway.server.middleware.auth import Access, access_to
from headway.server.routes.models import ModelEndpoint
from headway.server.routes.responses import ITEMS_PATH, RESPONSE_PATH, ItemsQuery
from headway.validation.values import Json

_SCHEMAS = "#/components/schemas/"
_INPUT_TYPES: dict[tuple[str, str], type[BaseModel]] = {
    ("GET", "/v1/files"): FilesQuery,
    ("POST", "/v1/files"): UploadFields,
    ("GET", "/v1/batches"): BatchesQuery,
    ("POST", "/v1/batches"): BatchBody,
    ("GET", ITEMS_PATH): ItemsQuery,
}

_URGENCY_HEADERS = [
    {
        "name": "X-Priority",
        "in": "header",
        "description": "interactive, normal, bulk, or a number. The lowest goes first.",
        "schema": {"type": "string"},
    },
    {
        "name": "X-Timeout",
        "in": "header",
        "description": "Seconds from the request's arrival until it is dropped.",
        "schema": {"type": "number", "minimum": 0},
    },
]

_RESPONSES = {
    "200": {"description": "The reply."},
    "default": {"description": "An error, in the shape of the route's API."},
}


def openapi_document(routes: Sequence[Route], *, needs_key: bool) -> Json:
    paths: Json = {}
    bodies: list[type[BaseModel]] = [BatchBody, *BODY_TYPES.values()]
    for route in routes:
        (method,) = (route.methods or set()) - {"HEAD"}
        operation = _operation(route, method)
        if access_to(route.path) is Access.OPEN:
            operation["security"] = []
        paths.setdefault(route.path_format, {})[method.lower()] = operation
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=_SCHEMAS + "{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headway", "version": headway.__version__},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{"key": []}, {"x-api-key": []}] if needs_key else [],
    }


def _operation(route: Route, method: str) -> Json:
    operation: Json = {"summary": inspect.getdoc(route.endpoint)}
    operation["parameters"] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    inputs = _INPUT_TYPES.get((method, route.path))
    if isinstance(route.endpoint, ModelEndpoint):
        inputs = BODY_TYPES[route.endpoint.method]
        operation = {"summary": inspect.getdoc(inputs), "parameters": _URGENCY_HEADERS}
    elif route.path.startswith(RESPONSE_PATH):
        operation["parameters"] += _URGENCY_HEADERS
    if inputs and method == "GET":
        for name, field in inputs.model_json_schema()["properties"].items():
            operation["parameters"].append({"name": name, "in": "query", "schema": field})
    elif inputs:
        operation["requestBody"] = {"required": True, "content": _content(inputs)}
    return operation | {"responses": _RESPONSES}


def _content(body: type[BaseModel]) -> Json:
    if body is not UploadFields:
        return {"application/json": {"schema": {"$ref": _SCHEMAS + body.__name__}}}
    form = body.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    form["required"].append("file")
    return {"multipart/form-data": {"schema": form}}
