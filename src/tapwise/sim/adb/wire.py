"""The framing of the adb host protocol."""

import socket


class RefusedError(Exception):
    """A request that is answered with FAIL."""


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.send = connection.sendall

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)

    def request(self) -> str:
        length = self.read(4)
        if length.strip(b"0123456789abcdefABCDEF"):
            raise RefusedError("a request starts with its length, in four hex digits")
        return self.read(int(length, 16)).decode(errors="replace")

    def finish(self) -> None:
        """Closing with input unread would reset the connection, and the client could lose the end of its reply."""
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(1)
        for _ in range(16):
            if not self._socket.recv(1 << 16):
                break


def block(text: str) -> bytes:
    data = text.encode()[:0xFFFF]
    return b"%04x%s" % (len(data), data)
