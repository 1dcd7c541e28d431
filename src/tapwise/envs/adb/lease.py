"""Keeps two workers, in one process or in several, from driving one device."""

import hashlib
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tapwise.core import ConfigError, DeviceLostError
from tapwise.envs.adb.device import Device
from tapwise.envs.adb.server import Server


def refuse_physical(device: Device) -> ConfigError:
    return ConfigError(
        f"{device.serial} is a physical phone. Evaluation and training run set-up commands and let the model act "
        "unasked, so it could send, buy or delete things. If the phone holds nothing of value, set "
        "env.options.physical=true; to approve each action, use `tapwise run`"
    )


def _lock(device: Device) -> BaseFileLock | None:
    name = hashlib.sha256(f"{Path.home()} {device.address}".encode()).hexdigest()[:24]
    lock = FileLock(Path(tempfile.gettempdir(), f"tapwise-device-{name}.lock"), thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    return lock


def lease(device: Device) -> BaseFileLock:
    if device.serial not in (states := device.server.states()):
        listed = ", ".join(states) or "none"
        raise DeviceLostError(f"the adb server at {device.server} has no device {device.serial}; it has {listed}")
    if not (lock := _lock(device)):
        raise DeviceLostError(f"another worker or run is driving {device.serial}; name each device once")
    return lock


def lease_any(server: Server, physical: bool, timeout: float) -> tuple[Device, BaseFileLock]:
    """The first free device. A phone that happens to be plugged in beside emulators is left alone."""
    states = server.states()
    devices = [Device(f"{server}/{serial}", timeout) for serial in sorted(states) if states[serial] == "device"]
    if not devices:
        listed = ", ".join(f"{serial} is {state}" for serial, state in states.items())
        fix = "start an emulator, or plug in a phone and allow USB debugging"
        raise DeviceLostError(
            f"the adb server at {server} has no device online ({listed or 'none is attached'}); {fix}"
        )
    phones = []
    for device in devices:
        if not physical and not device.is_emulator:
            phones.append(device)
        elif lock := _lock(device):
            return device, lock
    if not (count := len(devices) - len(phones)):
        raise refuse_physical(phones[0])
    raise DeviceLostError(f"other workers or runs drive every device at {server}; env.devices={count} is enough")
