"""The routes."""

from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from boostr.server.chat import Chat
from boostr.server.completions import Completions
from boostr.server.errors import ApiError, as_api_error, is_anthropic
from boostr.server.exchange import Exchange
from boostr.server.guard import Access, Guard, read_body
from boostr.server.messages import Messages
from boostr.server.metrics import Metrics
from boostr.server.responses import Responses
from boostr.server.service import Service
from boostr.server.translation import Translation
from boostr.server.wire import Json

_APIS: dict[str, type[Translation]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def create_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's own pages load scripts from other hosts, and its telemetry could quote a prompt.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    metrics, started = Metrics(service.engine), datetime.now(UTC)
    for path, api in _APIS.items():
        app.router.routes.append(Route(path, Exchange(api, service, metrics), methods=["POST"]))

    def described(name: str, request: Request) -> Json:
        context = service.model.config.context_length
        if is_anthropic(request.scope):
            times = {"created_at": started.isoformat(), "lifecycle": "active"}
            names = {"id": name, "display_name": name}
            return {"type": "model", **names, **times, "max_input_tokens": context}
        origin = {"created": int(started.timestamp()), "owned_by": "boostr"}
        return {"object": "model", "id": name, **origin, "max_model_len": context}

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        page = {"has_more": False, "first_id": service.names[0], "last_id": service.names[-1]}
        return {"object": "list", "data": [described(n, request) for n in service.names], **page}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        service.check_name(name)
        return described(name, request)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        try:
            return {"input_tokens": await service.count_tokens(Messages, await read_body(request))}
        except Exception as error:
            raise as_api_error(error) from None

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def measured() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error.response(request.scope)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}"
        if error.status_code == 404:
            message += ". The base URL ends in /v1 for OpenAI's clients, but not for Anthropic's"
        return ApiError(error.status_code, message).response(request.scope)

    app.add_middleware(Guard, access=access)
    if access.origins:  # the last one added is outermost, and a browser's preflight has no key
        anything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=[*access.origins], **anything)  # type: ignore[arg-type]
    return app
