"""The HTTP server. It listens on 127.0.0.1 only, and gives data only to requests with its token and its own Host."""

import json
import secrets
import socket
import threading
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import click
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from conceptfilter import InputError
from conceptfilter.runtime import log
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.review.session import Edit, Query, ReviewSession

_HOST = "127.0.0.1"
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

type Handler = Callable[[Request, bytes], Response]


def serve_review(learner: ActiveLearner, port: int, opens_browser: bool) -> None:
    """Print the page's address, and serve it until the process is interrupted."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error.strerror}; choose another --port, or omit it"
        ) from error
    session, token = ReviewSession(learner), secrets.token_urlsafe(24)
    click.echo(url := f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}")
    log.info("Every answer is saved at once. Press Ctrl+C to stop.")
    threading.Thread(target=session.images.find_blank_photos, daemon=True).start()
    if opens_browser:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    config = uvicorn.Config(create_app(session, token), log_level="warning", headers=list(_HEADERS.items()), ws="none")
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has shut down
        uvicorn.Server(config).run([listener])


def create_app(session: ReviewSession, token: str) -> Starlette:
    def send_page(request: Request, body: bytes) -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    def answer_api_request(request: Request, body: bytes) -> Response:
        if (kind := request.path_params["kind"]) == "edit":
            result = session.apply_edit(msgspec.json.decode(body, type=Edit))
        else:
            result = session.answer_query(kind, msgspec.json.decode(body or b"{}", type=Query))
        return Response(json.dumps(result), media_type="application/json")

    def send_download(request: Request, body: bytes) -> Response:
        return Response(session.encode_download(request.path_params["name"]), media_type="text/csv")

    def send_image(request: Request, body: bytes) -> Response:
        content = session.images.encode_image(**request.path_params)
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    def require_token(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
                return PlainTextResponse(
                    "Open the address that gcd-review printed, with its token.", HTTPStatus.FORBIDDEN
                )
            try:
                return await run_in_threadpool(handler, request, await request.body())
            except (InputError, OSError, msgspec.DecodeError) as error:
                return PlainTextResponse(str(error).encode(errors="replace"), HTTPStatus.BAD_REQUEST)

        return respond

    @asynccontextmanager
    async def save_on_shutdown(app: Starlette) -> AsyncIterator[None]:
        yield
        session.save_results()

    routes = [
        Route("/", require_token(send_page)),
        Mount("/static", StaticFiles(directory=_STATIC_DIRECTORY)),
        Route("/api/{kind}", require_token(answer_api_request), methods=["POST"]),
        Route("/download/{name}", require_token(send_download)),
        Route("/{size}/{row:int}", require_token(send_image)),
    ]
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])
    return Starlette(routes=routes, middleware=[hosts], lifespan=save_on_shutdown)
