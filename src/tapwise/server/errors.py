"""Refusals, in OpenAI's shape, which vLLM and SGLang's token route share."""

from fastapi.responses import JSONResponse

from tapwise.core import TapwiseError


class RequestError(TapwiseError):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, dict[str, str | None]]:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"WWW-Authenticate": "Bearer"} if self.status == 401 else None)
