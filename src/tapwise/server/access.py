"""Who may use the server. Imports nothing heavy, so that a mistake is reported at once."""

import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass, field

from tapwise.core import ConfigError

KEY_VARIABLE, TOKEN_VARIABLE = "TAPWISE_SERVE_API_KEY", "TAPWISE_SERVE_TOKEN"


def _secret(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{variable} holds characters that a bearer token cannot have")
    return value


def _bears(authorization: str, secret: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return bool(secret) and scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), secret.encode())


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    key: str = field(default="", repr=False)  # empty: anyone may generate
    token: str = field(default="", repr=False)  # empty: the control routes are off

    @classmethod
    def from_environment(cls, host: str, allow_reload: bool) -> "Access":
        token = _secret(TOKEN_VARIABLE) if allow_reload else ""
        if allow_reload and not token:
            raise ConfigError(f"--allow-reload needs a secret in {TOKEN_VARIABLE}, for clients to send as their token")
        return cls(host, _secret(KEY_VARIABLE), token)

    def may_control(self, authorization: str) -> bool:
        return _bears(authorization, self.token)

    def may_generate(self, authorization: str) -> bool:
        return not self.key or _bears(authorization, self.key) or self.may_control(authorization)

    def knows_host(self, header: str) -> bool:
        """A web page can point a name of its own at this machine, but it cannot make an address its origin."""
        name = (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in ("localhost", self.host.lower(), socket.gethostname().lower())
        return True


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on port {port} of {host}: {reason}. Change --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an acknowledgement
    return listener
