"""HTTP to one server, over connections that are kept."""

import json
from functools import cache
from typing import Any

import httpx

from tapwise.core import ConfigError, ServerError
from tapwise.engines.waiting import patience
from tapwise.policies.client import PromptTooLongError, may_pass

_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=3)  # both engines hang up after 5 idle seconds
_tls = cache(httpx.create_ssl_context)
SHORT_CONTEXT = "The server's context must hold model.max_prompt_tokens and model.max_reply_tokens together"


class UnansweredError(ServerError):
    """A failure that another try may not meet."""


class Link:
    """Each request borrows a transport: httpx's own pool does work quadratic in its connections on every request."""

    def __init__(self, url: str, token: str, token_env: str, timeout: float) -> None:
        self.url, self._token, self._token_env, self._timeout = url, token, token_env, timeout
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def get(self, route: str) -> Any:
        return await self._limited("GET", route, None)

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return await self._limited("POST", route, body or {})

    async def _limited(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        try:
            async with patience(self._timeout):
                return await self.send(method, route, body)
        except TimeoutError:
            raise UnansweredError(f"{self.url}{route} gave no reply within {self._timeout:g} s") from None

    async def send(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        """The reply's JSON, or None if it is something else. It has no time limit."""
        url, content = self.url + route, b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
        request = httpx.Request(method, url, headers=self._headers, content=content)
        try:
            try:
                response = await self._exchange(request)
            except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
                response = await self._exchange(request)  # the server may have hung up while the loop rested
        except httpx.HTTPError as error:
            raise UnansweredError(f"{url} could not be reached, or hung up ({type(error).__name__})") from None
        if not response.is_success:
            try:
                raise UnansweredError(f"{url} {may_pass(response, url, self._token, self._token_env)}")
            except PromptTooLongError as error:
                raise ConfigError(f"{error}\n{SHORT_CONTEXT}") from None
        try:
            return json.loads(response.content)
        except (ValueError, RecursionError):
            return None

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(_tls(), limits=_ONE_CONNECTION)
        try:
            response = await transport.handle_async_request(request)
            await response.aread()
        except BaseException:
            await transport.aclose()
            raise
        self._idle.append(transport)
        return response

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
