"""Says which node a device belongs on. Imports no Ray."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tapwise.cluster.worker import Worker
from tapwise.envs.settings import EnvSettings


@dataclass(eq=False)
class Node:
    id: str
    ip: str
    hostname: str
    weight: float  # its share of the devices
    room: int = 0  # 0 until a worker has found it fit
    workers: list[Worker] = field(default_factory=list)
    shunned_until: float = 0  # after a failure here, devices go elsewhere if they can
    failures: int = 0
    refusal: str = ""  # why it is unfit
    next_survey: float = 0

    @property
    def load(self) -> int:
        return sum(len(worker.devices) for worker in self.workers if not worker.death.done())


def _host(address: object) -> str | None:
    """Of a URL or `HOST:PORT/SERIAL`. None if the address means something on one machine only."""
    try:
        parts = urlsplit(text if "//" in (text := str(address)) else f"//{text}")
        host = parts.hostname if parts.scheme or (parts.port and parts.path) else None
    except ValueError:
        return None
    try:
        return None if ipaddress.ip_address(host or "").is_loopback else host
    except ValueError:
        return None if host == "localhost" else host


def reaching(nodes: Sequence[Node], settings: EnvSettings, device: int, driver_ip: str) -> list[Node]:
    """The nodes that may drive a device. Those that share an address stay on one machine, where their locks are."""
    if (address := settings.addresses[device] if settings.addresses else settings.options.get("address")) is None:
        return list(nodes)
    host = _host(address)
    if named := [node for node in nodes if host in (node.ip, node.hostname.lower())]:
        return named
    own = host and settings.addresses and settings.addresses.count(address) == 1
    return [node for node in nodes if own or node.ip == driver_ip]


def choose(nodes: Sequence[Node], current: Node | None, now: float) -> Node | None:
    """A device stays where it is, unless moving it makes the loads more even."""
    free = [node for node in nodes if node.load < node.room and not (current and node.shunned_until > now)]
    best = min(free, key=lambda node: (node.shunned_until > now, (node.load + 1) / node.weight), default=None)
    if current and not (best and (best.load + 1) / best.weight < current.load / current.weight):
        return current
    return best
