"""The OpenAPI document, made from the routes and the types that check their bodies."""

import inspect
from collections.abc import Sequence

from pydantic.json_schema import models_json_schema
from starlette.routing import Route

import headway
from headway.protocols.body import Body
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.parsing import Json
from headway.server.endpoint import ModelEndpoint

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
    "default": {"description": "An error in OpenAI's shape."},
}


def describe(routes: Sequence[Route], *, needs_key: bool) -> Json:
    paths: Json = {}
    bodies: list[type[Body]] = []
    for route in routes:
        if isinstance(route.endpoint, ModelEndpoint):
            bodies.append(BODY_TYPES[route.endpoint.method])
            paths[route.path_format] = {"post": _post(BODY_TYPES[route.endpoint.method])}
        else:
            paths[route.path_format] = {"get": _get(route)}
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=_SCHEMAS + "{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headway", "version": headway.__version__},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }


def _post(body_type: type[Body]) -> Json:
    schema = {"$ref": _SCHEMAS + body_type.__name__}
    return {
        "summary": inspect.getdoc(body_type),
        "parameters": _URGENCY_HEADERS,
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": _RESPONSES,
    }


def _get(route: Route) -> Json:
    return {
        "summary": inspect.getdoc(route.endpoint),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": _RESPONSES,
    }
