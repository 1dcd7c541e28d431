"""One client connection: a request to the host, or the choice of a device and then one of its services."""

import re
import struct
import threading
from collections.abc import Mapping

from tapwise.sim.adb import sync
from tapwise.sim.adb.device import SimDevice
from tapwise.sim.adb.wire import RefusedError, Wire, block

VERSION = 41  # on any other, the adb binary kills the server and starts its own
FEATURES = "shell_v2"
WAIT_SECONDS = 600
_POLL_SECONDS = 0.05
_EXIT = 3
_HOST = re.compile(r"host(?:-serial:(?P<serial>.+)|-transport-id:(?P<id>\d+)|-usb|-local)?:(?P<query>[a-z-]+)")
_TRANSPORT = re.compile(
    r"host:(?:(?:tport:|transport-)(?:any|usb|local)|(?:tport:serial|transport):(?P<serial>.+)|transport-id:(?P<id>\d+))"
)


class Session:
    def __init__(
        self, wire: Wire, devices: Mapping[str, SimDevice], ids: Mapping[str, int], closing: threading.Event
    ) -> None:
        self._wire, self._devices, self._ids, self._closing = wire, devices, ids, closing

    def serve(self) -> None:
        try:
            self._host(self._wire.request())
        except RefusedError as error:
            self._wire.send(b"FAIL" + block(str(error)))
        self._wire.finish()

    def _host(self, request: str) -> None:
        if chosen := _TRANSPORT.fullmatch(request):
            device = self._online(chosen)
            self._wire.send(b"OKAY" + (struct.pack("<Q", self._ids[device.serial]) if ":tport:" in request else b""))
            self._service(device, self._wire.request())
        elif not (asked := _HOST.fullmatch(request)):
            raise RefusedError("unknown host service")
        elif asked["query"].startswith("wait-for-"):
            self._wait(asked)
        else:
            self._wire.send(b"OKAY" + block(self._answer(asked)))

    def _answer(self, asked: re.Match[str]) -> str:
        match asked["query"]:
            case "version":
                return f"{VERSION:04x}"
            case "devices" | "devices-l" as query:
                return "".join(self._line(device, query == "devices-l") for device in list(self._devices.values()))
            case "host-features":
                return FEATURES
            case "features":
                self._online(asked)
                return FEATURES
            case "get-state":
                self._online(asked)
                return "device"
            case "get-serialno":
                return self._online(asked).serial
            case "get-devpath":
                self._online(asked)
                return "unknown"
            case "kill":
                raise RefusedError("tapwise sim is stopped with Ctrl-C")
        raise RefusedError("unknown host service")

    def _line(self, device: SimDevice, long: bool) -> str:
        state = "device" if device.online else "offline"
        if not long:
            return f"{device.serial}\t{state}\n"
        name, model, kind = (device.props.get(f"ro.product.{key}", "") for key in ("name", "model", "device"))
        details = f"product:{name} model:{model.replace(' ', '_')} device:{kind}"
        return f"{device.serial:<22} {state} {details} transport_id:{self._ids[device.serial]}\n"

    def _matching(self, asked: re.Match[str]) -> list[SimDevice]:
        return [
            device
            for serial, device in list(self._devices.items())
            if asked["serial"] in (None, serial) and asked["id"] in (None, str(self._ids[serial]))
        ]

    def _online(self, asked: re.Match[str]) -> SimDevice:
        match self._matching(asked):
            case [device] if device.online:
                return device
            case [_]:
                raise RefusedError("device offline")
            case [] if wanted := asked["serial"] or asked["id"]:
                raise RefusedError(f"device '{wanted}' not found")
            case []:
                raise RefusedError("no devices/emulators found")
        raise RefusedError("more than one device/emulator")

    def _wait(self, asked: re.Match[str]) -> None:
        self._wire.send(b"OKAY")
        for _ in range(round(WAIT_SECONDS / _POLL_SECONDS)):
            if any(device.online for device in self._matching(asked)) != asked["query"].endswith("disconnect"):
                return self._wire.send(b"OKAY")
            if self._closing.wait(_POLL_SECONDS):
                break
        raise RefusedError("gave up waiting for the device")

    def _service(self, device: SimDevice, request: str) -> None:
        head, _, line = request.partition(":")
        name, *options = head.split(",")
        if name == "sync":
            self._wire.send(b"OKAY")
            sync.serve(self._wire, device)
        elif name == "root":
            self._wire.send(b"OKAYadbd is already running as root\n")
        elif name not in ("shell", "exec"):
            raise RefusedError("closed")
        elif not line:
            raise RefusedError("the simulated phone has no interactive shell; give a command")
        else:
            self._shell(device, line, "v2" in options)

    def _shell(self, device: SimDevice, line: str, packets: bool) -> None:
        fault = device.receive(line)
        if fault == "offline":
            raise RefusedError("device offline")
        self._wire.send(b"OKAY")
        if fault == "drop" or (fault == "slow" and self._closing.wait(device.faults.slow_seconds)):
            return
        chunks, status = device.run(line)
        if packets:
            reply = b"".join(
                struct.pack("<BI", stream, len(part := data[at : at + sync.CHUNK])) + part
                for stream, data in [*chunks, (_EXIT, bytes([status % 256]))]
                for at in range(0, len(data), sync.CHUNK)
            )
        else:
            reply = b"".join(data for _, data in chunks)
        self._wire.send(reply[: len(reply) // 2] if fault == "cut" else reply)
