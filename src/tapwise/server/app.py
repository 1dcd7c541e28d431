"""Puts the routes together, and runs them."""

import socket
from collections.abc import Callable

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from tapwise.server import chat, sglang, vllm
from tapwise.server.access import Access
from tapwise.server.asking import ask, from_ids
from tapwise.server.errors import RequestError
from tapwise.server.guard import Guard
from tapwise.server.model import ServedModel
from tapwise.server.sampling import Options
from tapwise.server.worker import TheWorker, Worker

_health = APIRouter()
_CONTROL = frozenset(one.path for one in [*vllm.control.routes, *sglang.control.routes] if isinstance(one, APIRoute))


@_health.get("/health")
@_health.get("/ready")
async def alive() -> Response:
    return Response()


@_health.get("/health_generate")
async def generates(worker: TheWorker) -> Response:
    if worker.paused:
        raise RequestError("Generation is paused", 503)
    await ask(worker, from_ids(worker.model, [worker.model.vlm.encoder.end_id], []), Options(0, 1), 1, 0)
    return Response()


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problem = max(error.errors(), key=lambda one: len(one["loc"]))  # of a union, the member that got furthest
        where = ".".join(str(key) for key in problem["loc"][1:] if str(key).isidentifier() or isinstance(key, int))
        where = "" if problem["type"] == "json_invalid" else where
        error = RequestError(f"{where or 'body'}: {problem['msg']:.300}", param=where or None)
    elif isinstance(error, HTTPException):
        error = RequestError(error.detail, error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError("The server failed. Its log has the cause", 500)
    return error.response()


class Server(uvicorn.Server):
    """Start it with `run([listener])`."""

    def __init__(self, model: ServedModel, access: Access, on_ready: Callable[[], None]) -> None:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.worker = app.state.worker = Worker(model)
        self._on_ready = on_ready
        for router in (_health, chat.routes, vllm.routes, vllm.control, sglang.routes, sglang.control):
            app.include_router(router)
        for kind in (RequestError, RequestValidationError, HTTPException, Exception):
            app.add_exception_handler(kind, _refuse)
        config = uvicorn.Config(
            Guard(app, access, _CONTROL),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they close it first
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.worker.pause("abort", refuse=True)
        await super().shutdown(sockets)
