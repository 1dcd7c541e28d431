"""Runs inside a container, on the image's own Python: `HOST PORT TARGET` passes connections to a loopback port."""

import socket
import sys
import threading
from contextlib import suppress


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        for data in iter(lambda: source.recv(65536), b""):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _serve(client: socket.socket, port: int) -> None:
    with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as target:
        threading.Thread(target=_pump, args=(client, target), daemon=True).start()
        _pump(target, client)


if __name__ == "__main__":
    listener = socket.socket()
    listener.bind((sys.argv[1], int(sys.argv[2])))
    listener.listen()
    print("relaying from port", listener.getsockname()[1], flush=True)
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], int(sys.argv[3])), daemon=True).start()
