"""How each family of images is started and reached."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preset:
    # `ports`: the console, adb and gRPC ports are published. `host`: the emulator opens them on the host's network.
    # `server`: the container's own adb server is published.
    reach: Literal["ports", "host", "server"]
    adb: str  # the binary inside the container
    serial: str = ""  # the emulator's name inside the container, if it is not the same as outside
    image: str = ""
    command: tuple[str, ...] = ()
    after_boot: tuple[tuple[str, ...], ...] = ()  # arguments of adb


_SDK_ADB, _LAB_ADB = "/android/sdk/platform-tools/adb", "/root/.android/platform-tools/adb"

PRESETS = {
    "google": Preset("ports", _SDK_ADB, serial="emulator-5556"),
    "mobilerl-androidworld": Preset("host", _SDK_ADB, image="xuyifan0731/mobilerl-androidworld-eval"),
    "mobilerl-androidlab": Preset(
        "server",
        _LAB_ADB,
        serial="emulator-5554",
        image="xuyifan0731/mobilerl-androidlab-eval",
        # The emulator listens on the container's loopback, and the AVD may trust only the container's adb key.
        command=(
            "sh",
            "-c",
            f"{_LAB_ADB} -a -P 5037 start-server && "
            "exec /root/.android/emulator/emulator -avd Pixel_7_Pro_API_33 -no-snapshot-save -no-window -no-audio",
        ),
        after_boot=(
            ("shell", "svc wifi enable; sleep 1; su 0 cmd -w wifi connect-network AndroidWifi open"),
            ("emu", "geo", "fix", "-122.156", "37.438"),  # AndroidLab's place; this console is out of the host's reach
        ),
    ),
}
