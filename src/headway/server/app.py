"""The routes of one served model, as an ASGI application."""

from functools import cache

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headway.protocols.openai.bodies import Body
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.completions import CompletionBody
from headway.protocols.openai.errors import ErrorReply
from headway.protocols.openai.models import ServedModel
from headway.protocols.openai.tokens import DetokenizeBody, TokenizeBody
from headway.server.endpoint import ModelEndpoint
from headway.server.errors import ERROR_HANDLERS, error_response
from headway.server.keys import RequireKey
from headway.server.lanes import Lanes
from headway.server.openapi import describe
from headway.server.replies import JsonResponse

_MODEL_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def create_app(model: ServedModel, *, api_key: str | None = None) -> Starlette:
    async def list_models(request: Request) -> Response:
        """Lists the served models."""
        return JsonResponse({"object": "list", "data": [model.card()]})

    async def get_model(request: Request) -> Response:
        """Describes one served model."""
        model.check_name(request.path_params["model"])
        return JsonResponse(model.card())

    async def health(request: Request) -> Response:
        """Answers 200 while the engine runs, and 503 once it has died. Needs no key."""
        if model.engine.healthy:
            return JsonResponse({"status": "ok"})
        return error_response(ErrorReply(503, "the engine has stopped; restart the server"))

    async def openapi(request: Request) -> Response:
        return JsonResponse(document())

    lanes = Lanes()
    routes = [
        *(
            Route(path, ModelEndpoint(body_type, model, lanes), methods=["POST"])
            for path, body_type in _MODEL_ROUTES.items()
        ),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
        Route("/health", health),
    ]
    document = cache(lambda: describe(routes, needs_key=api_key is not None))
    return Starlette(
        routes=[*routes, Route("/openapi.json", openapi)],
        middleware=[] if api_key is None else [Middleware(RequireKey, api_key)],
        exception_handlers=ERROR_HANDLERS,
    )
