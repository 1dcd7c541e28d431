"""Reaches the Docker engine, and finds tapwise's containers there by their labels."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

import docker
from docker.errors import APIError, DockerException, NotFound

from tapwise.core import EnvError, TapwiseError
from tapwise.envs.emulators import ports

NAME, _HOST, _PID, _PORT = "tapwise.emulator", "tapwise.host", "tapwise.pid", "tapwise.port"


@dataclass(frozen=True)
class Listed:
    id: str
    name: str
    image: str
    state: str
    port: int
    process: str
    owner: Literal["alive", "gone", "unknown"]  # unknown: it was started from another machine


@contextmanager
def connect(failure: type[TapwiseError] = EnvError) -> Iterator[docker.DockerClient]:
    """A client, whose errors come out as `failure`."""
    try:
        with closing(docker.from_env()) as client:
            yield client
    except APIError as error:
        raise failure(f"the Docker engine refused: {error.explanation}") from None
    except (DockerException, OSError) as error:
        fix = (
            "join the docker group (`sudo usermod -aG docker $USER`) and log in again"
            if "Permission denied" in str(error)
            else "install Docker and start it (`sudo systemctl start docker`), or correct DOCKER_HOST"
        )
        raise failure(f"cannot reach the Docker engine; {fix}. The cause: {error}") from None


def labels(name: str, port: int) -> dict[str, str]:
    return {NAME: name, _HOST: socket.gethostname(), _PID: str(os.getpid()), _PORT: str(port)}


def listed(client: docker.DockerClient) -> list[Listed]:
    found = []
    for row in client.api.containers(all=True, filters={"label": NAME}):
        marks = row["Labels"]
        # `docker commit` copies labels into an image, and so onto containers that are not ours. It copies no name.
        if f"/{marks[NAME]}" not in row["Names"]:
            continue
        port, host = int(marks[_PORT]), marks[_HOST]
        owner: Literal["alive", "gone", "unknown"] = "unknown"
        if host == socket.gethostname():
            owner = "alive" if ports.is_held(port) else "gone"
        found.append(Listed(row["Id"], marks[NAME], row["Image"], row["State"], port, f"{marks[_PID]}@{host}", owner))
    return found


def remove(client: docker.DockerClient, container: str) -> None:
    with suppress(NotFound):
        client.api.remove_container(container, force=True, v=True)


def clean(everything: bool = False) -> tuple[list[Listed], list[Listed]]:
    """Remove the containers whose process is gone, or all of tapwise's. Returns those removed and those spared."""
    removed, spared, refusals = [], [], []
    with connect() as client:
        for container in listed(client):
            if not everything and container.owner != "gone":
                spared.append(container)
                continue
            try:
                remove(client, container.id)
                removed.append(container)
            except APIError as error:
                refusals.append(f"{container.name}: {error.explanation}")
    if refusals:
        raise EnvError(f"removed {len(removed)} containers, but the Docker engine kept " + "; ".join(refusals))
    return removed, spared
