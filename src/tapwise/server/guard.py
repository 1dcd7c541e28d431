"""Checks who is asking and how much they send, before any of it is parsed."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tapwise.server.access import KEY_VARIABLE, TOKEN_VARIABLE, Access
from tapwise.server.errors import RequestError

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 1 << 30  # in the bodies of all the requests under way
_SMALL_BYTES = 4096  # always let in, so that a full server can still be resumed
_OPEN = ("/health", "/ready")


class Guard:
    def __init__(self, app: ASGIApp, access: Access, control: frozenset[str]) -> None:
        self._app, self._access, self._control, self._held = app, access, control, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), bytearray()
        try:
            self._admit(scope["path"], headers)
            if await self._read(headers, receive, body):
                await self._answer(scope, {"type": "http.request", "body": body}, receive, send)
        except RequestError as error:
            await error.response()(scope, receive, send)
        finally:
            self._held -= len(body)

    def _admit(self, path: str, headers: Headers) -> None:
        access, bearer = self._access, headers.get("authorization", "")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise RequestError("Requests from web pages are refused", 403)
        if not (access.key or access.may_control(bearer) or access.knows_host(headers.get("host", ""))):
            raise RequestError(f"Unknown Host. Use the server's address, or start it with {KEY_VARIABLE} set", 403)
        if path in self._control and not access.token:
            raise RequestError("The control routes are off. Start the server with --allow-reload", 403)
        if path in self._control and not access.may_control(bearer):
            raise RequestError(f"This route needs the server's {TOKEN_VARIABLE} as a bearer token", 401)
        if path not in _OPEN and not access.may_generate(bearer):
            raise RequestError("The API key is missing or wrong", 401, code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive, body: bytearray) -> bool:
        """False if the client has gone."""
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        while max(len(body), int(headers.get("content-length", 0))) <= MAX_BODY_BYTES:
            if (message := await receive())["type"] != "http.request":
                return False
            body += message.get("body", b"")
            self._held += len(message.get("body", b""))
            if body and not is_json:
                raise RequestError("The body's Content-Type must be application/json", 415)
            if self._held > MAX_HELD_BYTES and len(body) > _SMALL_BYTES:
                raise RequestError("The server holds too many requests. Try again later", 429)
            if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
                return True
        raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413)

    async def _answer(self, scope: Scope, request: Message, receive: Receive, send: Send) -> None:
        """A client that hangs up gives up its replies. A control request always runs to its end."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait(request)
        answer, gone = asyncio.ensure_future(self._app(scope, messages.get, send)), asyncio.ensure_future(receive())
        if scope["path"] not in self._control:
            gone.add_done_callback(lambda _: answer.cancel())
        await asyncio.wait([answer])
        gone.cancel()
        if not answer.cancelled():
            answer.result()
