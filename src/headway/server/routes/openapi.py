"""The OpenAPI document, made from the routes and the types that check their bodies."""

import inspect
from collections.abc import Sequence

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

import headway
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.openai.batches import BatchBody, BatchesQuery, FilesQuery, UploadFields
from headway.protocols.parsing import Json
from headway.server.middleware.auth import Access, access_to
from headway.server.routes.models import ModelEndpoint

_SCHEMAS = "#/components/schemas/"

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
    if isinstance(route.endpoint, ModelEndpoint):
        body_type = BODY_TYPES[route.endpoint.method]
        return {
            "summary": inspect.getdoc(body_type),
            "parameters": _URGENCY_HEADERS,
            "requestBody": _json_body(body_type),
            "responses": _RESPONSES,
        }
    query = _QUERIES.get((method, route.path))
    in_query = query.model_json_schema()["properties"] if query else {}
    parameters = [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()),
    ]
    body = _BODIES.get((method, route.path))
    return {
        "summary": inspect.getdoc(route.endpoint),
        "parameters": parameters,
        **({"requestBody": body} if body else {}),
        "responses": _RESPONSES,
    }


def _json_body(body_type: type[BaseModel]) -> Json:
    schema = {"$ref": _SCHEMAS + body_type.__name__}
    return {"required": True, "content": {"application/json": {"schema": schema}}}


def _form() -> Json:
    schema = UploadFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"].append("file")
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


_BODIES = {("POST", "/v1/files"): _form(), ("POST", "/v1/batches"): _json_body(BatchBody)}
_QUERIES: dict[tuple[str, str], type[BaseModel]] = {
    ("GET", "/v1/files"): FilesQuery,
    ("GET", "/v1/batches"): BatchesQuery,
}
