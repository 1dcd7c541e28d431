"""Docker, KVM, ports, and room for emulators."""

import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError
from tapwise.envs.emulators import engine, host, ports
from tapwise.envs.emulators.settings import EmulatorSettings
from tapwise.training.doctor.findings import Findings, Result, attempt, failure

_USUAL = EmulatorSettings(image="any")
_RESTART = "restart Docker (`sudo systemctl restart docker`)"


def check_containers(settings: EmulatorSettings | None, count: int) -> Findings:
    """With no settings, for an emulator of the usual size."""
    info: dict[str, Any] = {}
    findings = {
        "Docker": attempt(partial(_docker, info), _RESTART),
        "KVM": attempt(partial(_kvm, info), host.KVM_FIX),
        "ports": attempt(partial(_ports, (settings or _USUAL).first_port, count), "lower env.emulators.first_port"),
    }
    return findings | ({"emulators": attempt(partial(_room, settings, count, info), _RESTART)} if info else {})


def _is_elsewhere(info: dict[str, Any]) -> bool:
    return bool(info) and info["Name"] != socket.gethostname()


def _docker(info: dict[str, Any]) -> Result:
    with engine.connect() as client:
        info |= client.info()
        detail = f"the engine on {info['Name']} answers, with API {client.api.api_version}"
        if left := sum(container.owner == "gone" for container in engine.listed(client)):
            return Result("warn", f"{detail}; dead runs left {left} containers", "run `tapwise devices clean`")
    return Result("ok", detail)


def _kvm(info: dict[str, Any]) -> Result:
    if _is_elsewhere(info):
        return Result("note", "the engine has another /dev, so a missing KVM shows only when a container starts")
    host.check_kvm()
    return Result("ok", f"{host.KVM} is there")


def _ports(first: int, count: int) -> Result:
    blocks: list[int] = []
    with ExitStack() as held:
        for _ in range(count):
            port, hold = ports.reserve(first, blocks)
            held.enter_context(hold)
            blocks.append(port)
    return Result("ok", f"{4 * count} are free for emulators, between {blocks[0]} and {blocks[-1] + 3}")


def _room(settings: EmulatorSettings | None, count: int, info: dict[str, Any]) -> Result:
    if not settings:
        if _is_elsewhere(info):
            return Result("note", "room on the engine's machine is checked for a recipe that has env.emulators")
        host.check_memory(count, _USUAL.memory_gb)
        host.check_disk(count, _USUAL.disk_gb, Path(info["DockerRootDir"]))
        return Result("ok", f"there is memory and disk for {count}")
    try:
        host.check_host(settings, count)
    except ConfigError as error:
        _, causes, fixes = zip(*(failure(line, _RESTART) for line in str(error).splitlines()), strict=True)
        return Result("fail", "\n".join(causes), "\n".join(fixes))
    return Result("ok", f"Docker has {settings.full_image}, and room for {count}")
