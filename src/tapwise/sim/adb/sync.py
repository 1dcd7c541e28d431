"""adb's file service, version 1: stat, list, pull and push."""

import stat
import struct

from tapwise.sim.adb.device import SimDevice
from tapwise.sim.adb.files import MAX_BYTES, MAX_PATH, Files, absolute
from tapwise.sim.adb.wire import Wire

CHUNK = 64 << 10
_MODIFIED = 1_700_000_000  # clients take a time of zero to mean that there is no such file


def serve(wire: Wire, device: SimDevice) -> None:
    while True:
        verb, length = struct.unpack("<4sI", wire.read(8))
        if verb == b"QUIT":
            return
        try:
            if length > MAX_PATH:
                raise ValueError("path too long")
            path = wire.read(length).decode(errors="replace")
            content = _receive(wire) if verb == b"SEND" else b""
            with device.lock:
                reply = _answer(device.files, verb, path, content)
        except ValueError as error:
            return wire.send(_packet(b"FAIL", str(error).encode()))
        wire.send(reply)


def _answer(files: Files, verb: bytes, path: str, content: bytes) -> bytes:
    try:
        if verb == b"STAT":
            return b"STAT" + _stat(files, path)
        if verb == b"LIST":
            entries = (_packet(b"DENT" + _stat(files, f"{path}/{name}"), name.encode()) for name in files.names(path))
            return b"".join(entries) + b"DONE" + bytes(16)
        if verb == b"RECV":
            content = files.read(path)
            chunks = (_packet(b"DATA", content[at : at + CHUNK]) for at in range(0, len(content), CHUNK))
            return b"".join(chunks) + _packet(b"DONE", b"")
        if verb == b"SEND":
            files.write(path.rpartition(",")[0], content)
            return _packet(b"OKAY", b"")
    except OSError as error:
        raise ValueError(f"open failed: {error.strerror}") from None
    raise ValueError(f"unknown command {verb.hex()}")


def _receive(wire: Wire) -> bytes:
    content = bytearray()
    while True:
        verb, length = struct.unpack("<4sI", wire.read(8))
        if verb == b"DONE":
            return bytes(content)
        if verb != b"DATA" or length > CHUNK:
            raise ValueError("invalid data message")
        if len(content) + length > MAX_BYTES:
            raise ValueError("write failed: No space left on device")
        content += wire.read(length)


def _stat(files: Files, path: str) -> bytes:
    if files.is_folder(path):
        return struct.pack("<3I", stat.S_IFDIR | 0o771, 4096, _MODIFIED)
    if absolute(path) in files:
        return struct.pack("<3I", stat.S_IFREG | 0o660, len(files.read(path)), _MODIFIED)
    return bytes(12)


def _packet(head: bytes, data: bytes) -> bytes:
    return head + struct.pack("<I", len(data)) + data
