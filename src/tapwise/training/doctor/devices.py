"""adb servers and their devices. Nothing here presses, types, launches or sets anything."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from tapwise.core import DeviceLostError, EnvError
from tapwise.envs.adb.device import Device
from tapwise.envs.adb.keyboard import ADB_KEYBOARD
from tapwise.envs.adb.lease import lease
from tapwise.envs.adb.server import Server, parse_address
from tapwise.training.doctor.findings import Findings, Result, attempt, failed, failure, softened

_RESTART = "reconnect or restart it, and check `adb devices`"
_KEYBOARD_FIX = "get it from github.com/senzhk/ADBKeyBoard and run `adb install ADBKeyboard.apk`"


class Survey:
    """Examines the devices at `addresses`. An address with no serial stands for all of its server's."""

    def __init__(self, addresses: Sequence[str | None], needs_tree: bool = False, physical: bool = True) -> None:
        self._places = [parse_address(address) for address in addresses]
        self._needs_tree, self._physical = needs_tree, physical
        self._states: dict[str, dict[str, str]] = {}
        self._keyboards: dict[str, bool] = {}
        self.emulators: list[str] = []  # the addresses of those that are sound and free

    def servers(self) -> Findings:
        servers = {str(server): server for server, _ in self._places}
        names = {"adb" if len(servers) == 1 else f"adb {place}": server for place, server in servers.items()}
        return {name: attempt(partial(self._list, server), "restart the adb server") for name, server in names.items()}

    def _list(self, server: Server) -> Result:
        states = self._states[str(server)] = server.states()
        return Result("ok", f"the server at {server} lists {', '.join(states) or 'no device'}")

    def everything(self) -> Findings:
        """One sound device is enough, since a run sets the others aside."""
        findings = self.servers()
        devices = [
            Device(f"{server}/{serial}")
            for server, named in self._places
            if str(server) in self._states
            for serial in ([named] if named else self._states[str(server)])
        ]
        with ThreadPoolExecutor(32) as threads:
            results = threads.map(lambda device: attempt(partial(self._examine, device), _RESTART), devices)
        own = {d.address if len(findings) > 1 else d.serial: r for d, r in zip(devices, results, strict=True)}
        findings |= {f"device {name}": result for name, result in own.items()}
        if self._states and not devices:
            fix = "start an emulator, plug in a phone and allow USB debugging, or run `tapwise sim --adb-port N`"
            findings["devices"] = Result("fail", "none is attached", fix)
        if len(failed(own)) < len(own):
            findings = softened(findings, failed(findings), "warn")
        self.emulators.sort()
        return findings | {"ADB Keyboard": self._keyboard()}

    def _examine(self, device: Device) -> Result:
        device.wait_until_ready(0)
        if not ((is_emulator := device.is_emulator) or self._physical):
            fix = "use an emulator or, if the phone holds nothing of value, set env.options.physical=true"
            return Result("fail", "a physical phone, which training leaves alone", fix)
        kind = "an emulator" if is_emulator else "a physical phone"
        self._keyboards[device.address] = ADB_KEYBOARD in device.query(["ime", "list", "-a", "-s"]).split()
        with ExitStack() as held:
            try:  # a second uiautomator would make the other run's dump fail
                held.callback(lease(device).release)
            except DeviceLostError:
                return Result(
                    "warn", f"{kind} that another run is driving, so not examined", "wait for that run to end"
                )
            width, height = device.screenshot().size
            result = Result("ok", f"{kind}, booted, with a {width}x{height} screenshot and a UI tree")
            try:
                device.tree()
            except EnvError as error:
                result = failure(str(error), _RESTART)._replace(status="fail" if self._needs_tree else "warn")
        if is_emulator and result.status != "fail":
            self.emulators.append(device.address)
        return result

    def _keyboard(self) -> Result:
        if not self._keyboards:
            return Result("note", "there is no device to look on")
        if lacking := sorted(address.partition("/")[2] for address, has in self._keyboards.items() if not has):
            return Result("warn", f"not on {', '.join(lacking)}, so only ASCII can be typed there", _KEYBOARD_FIX)
        return Result("ok", "installed; tapwise turns it on when a text needs it")
