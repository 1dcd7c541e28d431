"""Properties, settings and input methods."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tapwise.sim.adb.shell import Argv, CommandError, Result

if TYPE_CHECKING:
    from tapwise.sim.adb.device import SimDevice

ADB_KEYBOARD = "com.android.adbkeyboard/.AdbIME"
STOCK_KEYBOARD = "com.android.inputmethod.latin/.LatinIME"
MAX_SETTINGS = 256
MAX_VALUE = 4096


def default_props(serial: str) -> dict[str, str]:
    return {
        "init.svc.bootanim": "stopped",
        "ro.boot.qemu": "1",
        "ro.build.version.release": "13",
        "ro.build.version.sdk": "33",
        "ro.kernel.qemu": "1",
        "ro.product.device": "sim",
        "ro.product.model": "tapwise_sim",
        "ro.product.name": "tapwise",
        "ro.serialno": serial,
        "sys.boot_completed": "1",
    }


def _installed(device: SimDevice) -> list[str]:
    return [STOCK_KEYBOARD, ADB_KEYBOARD][: 1 + device.keyboard_installed]


def _enabled(device: SimDevice) -> list[str]:
    return _installed(device)[: 1 + device.keyboard_enabled]


def current_keyboard(device: SimDevice) -> str:
    return _enabled(device)[-1] if device.keyboard_selected else STOCK_KEYBOARD


def _getprop(device: SimDevice, argv: Argv) -> Result:
    if argv[1:]:
        return (device.props.get(argv[1]) or "".join(argv[2:3])) + "\n", 0
    return "".join(f"[{name}]: [{value}]\n" for name, value in sorted(device.props.items())), 0


def _table(device: SimDevice, name: str) -> dict[str, str]:
    live = {
        "system": {"user_rotation": str(device.rotation)},
        "secure": {
            "default_input_method": current_keyboard(device),
            "enabled_input_methods": ":".join(_enabled(device)),
        },
    }
    return device.settings[name] | live.get(name, {})


def _settings(device: SimDevice, argv: Argv) -> Result:
    match argv[1:]:
        case [_, table, *_] if table not in device.settings:
            raise CommandError(f"Invalid namespace '{table}'", 255)
        case ["get", table, key]:
            return _table(device, table).get(key, "null") + "\n", 0
        case ["list", table]:
            return "".join(f"{key}={value}\n" for key, value in sorted(_table(device, table).items())), 0
        case ["put", "system", "user_rotation", "0" | "1" | "2" | "3" as turns]:
            device.rotation = int(turns)
        case ["put", "secure", "default_input_method", keyboard]:
            device.keyboard_selected = keyboard == ADB_KEYBOARD
        case ["put", table, key, value]:
            if len({*device.settings[table], key}) > MAX_SETTINGS or len(key + value) > MAX_VALUE:
                raise CommandError("settings: too many settings, or too long a value", 255)
            device.settings[table][key] = value
        case ["delete", table, key]:
            return f"Deleted {int(device.settings[table].pop(key, None) is not None)} rows\n", 0
        case _:
            raise CommandError("Bad arguments", 255)
    return "", 0


def _ime(device: SimDevice, argv: Argv) -> Result:
    match argv[1:]:
        case ["list", *flags]:
            keyboards = _installed(device) if "-a" in flags else _enabled(device)
            return "".join(f"{name}\n" if "-s" in flags else f"{name}:\n  mId={name}\n" for name in keyboards), 0
        case ["enable" | "disable" as verb, name] if name not in _installed(device):
            raise CommandError(f"Unknown input method {name} cannot be {verb}d for user #0", 255)
        case ["enable" | "disable" as verb, name]:
            change = "already" if (name in _enabled(device)) == (verb == "enable") else "now"
            if name == ADB_KEYBOARD:
                device.keyboard_selected = current_keyboard(device) == name and verb == "enable"
                device.keyboard_enabled = verb == "enable"
            return f"Input method {name}: {change} {verb}d for user #0\n", 0
        case ["set", name]:
            if name not in _enabled(device):
                raise CommandError(f"Unknown input method {name} cannot be selected for user #0", 255)
            device.keyboard_selected = name == ADB_KEYBOARD
            return f"Input method {name} selected for user #0\n", 0
    raise CommandError(f"Unknown command: {' '.join(argv[1:])}", 255)


COMMANDS = {"getprop": _getprop, "settings": _settings, "ime": _ime}
