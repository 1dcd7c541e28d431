"""An engine of vLLM or SGLang replicas."""

import asyncio
import itertools
import socket
import sys
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapwise.core import ServerError
from tapwise.core.seeds import derive_seed
from tapwise.dialects import Dialect
from tapwise.engines.api import Api, Launch, Request, Sampled
from tapwise.engines.link import UnansweredError
from tapwise.engines.policy import DataUrls, RemotePolicy
from tapwise.engines.process import Process, program
from tapwise.engines.replica import FIRST_PAUSE, LONGEST_PAUSE, Replica, Wanted
from tapwise.engines.settings import RolloutSettings
from tapwise.engines.sglang import Sglang
from tapwise.engines.vllm import Vllm
from tapwise.engines.waiting import patience
from tapwise.engines.weights import Publisher
from tapwise.models.vlm import Vlm
from tapwise.policies.base import Policy

APIS: dict[str, Api] = {"vllm": Vllm(), "sglang": Sglang()}
_LOGS, _WEIGHTS = "servers", "server_weights"
_MAX_HOMES = 1 << 16
_SPARE_TOKENS = 16  # SGLang keeps a few places of its context for itself


def _allow_sockets(count: int) -> None:
    """The usual limit on open files is 1,024, and 256 on macOS."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class RemoteEngine:
    def __init__(self, settings: RolloutSettings, vlm: Vlm, dialect: Dialect, out: Path) -> None:
        self._settings, self._vlm, self._dialect, self._out = settings, vlm, dialect, out.resolve()
        self._api, root = APIS[settings.engine], self._out / _WEIGHTS
        if settings.weights_folder:  # other runs may use it too
            own = f"{_WEIGHTS}_{derive_seed(socket.gethostname(), str(self._out)):016x}"
            root = Path(settings.weights_folder).expanduser().resolve() / own
        if not settings.urls:
            program(settings)
        # A real engine has GPUs, though the driver's model may be on the CPU.
        on_gpus = settings.launch == "engine" and not settings.urls
        bf16 = vlm.bf16 or (on_gpus and vlm.settings.precision == "auto")
        self._publisher = Publisher(vlm, root, bf16, attached=bool(settings.urls), sglang=settings.engine == "sglang")
        self._replicas: list[Replica] = []
        self._homes: dict[Hashable, Replica] = {}
        self._turns, self._urls, self._waited = itertools.count(), DataUrls(), False

    async def start(self) -> None:
        """Every replica loads the present weights, which shows that it can read their folder."""
        settings = self._settings
        await asyncio.to_thread(self._publisher.begin)
        self._published = self._vlm.version, self._vlm.restores
        self._wanted = Wanted(await asyncio.to_thread(self._publisher.publish))
        servers: list[Process | str] = [*settings.addresses()] or [*self._processes()]
        _allow_sockets(len(servers) * settings.concurrency)
        replicas = self._replicas = [Replica(settings, self._api, self._wanted, server) for server in servers]
        await self._wanted.changes.until(lambda: any(r.gone for r in replicas) or all(r.ready for r in replicas))
        for replica in replicas:
            if replica.gone and replica.problem:
                # Bad input would have the run folder emptied, and a launched server's log is needed.
                raise replica.problem if settings.urls else ServerError(str(replica.problem))

    def _processes(self) -> list[Process]:
        settings, vlm, publisher = self._settings, self._vlm, self._publisher
        context = vlm.settings.max_prompt_tokens + vlm.settings.max_reply_tokens + _SPARE_TOKENS
        context = min(context, getattr(vlm.model.config.get_text_config(), "max_position_embeddings", context))
        gpus = len(settings.gpus) // settings.replicas or 1
        device = "cuda" if settings.gpus else vlm.settings.device
        launch = Launch(publisher.base, publisher.bf16, context, publisher.lora_rank, gpus, settings.share_gpus, device)
        return [Process(settings, self._api, launch, i, self._out / _LOGS) for i in range(settings.replicas)]

    def policy(self, temperature: float) -> Policy:
        return RemotePolicy(self._vlm, self._dialect, temperature, self._sample, self._urls)

    async def load(self) -> None:
        wanted, replicas, present = self._wanted, self._replicas, (self._vlm.version, self._vlm.restores)
        if moved := present != self._published:
            wanted.weights, self._published = await asyncio.to_thread(self._publisher.publish), present
            self._homes.clear()  # no cache is left to hit, so the groups are dealt out evenly again
        wanted.asleep = False
        wanted.changes.notify()
        while not (any(r.ready for r in replicas) and all(r.ready or r.problem for r in replicas)):
            await self._usable()
            await wanted.changes.until(lambda: all(r.ready or r.problem for r in replicas))
        if moved:
            await asyncio.to_thread(
                self._publisher.prune, [r.weights for r in replicas if r.weights] + [wanted.weights]
            )

    async def sleep(self) -> None:
        if self._settings.share_gpus:
            self._wanted.asleep = True
            self._wanted.changes.notify()
            await self._wanted.changes.until(lambda: all(replica.off_gpus for replica in self._replicas))

    async def _sample(self, request: Request, group: Hashable) -> tuple[Sampled, int]:
        failures = 0
        while True:
            if (home := self._homes.get(group)) is None or home.problem:
                usable = await self._usable()
                if len(self._homes) >= _MAX_HOMES:
                    self._homes.clear()
                if (home := self._homes.get(group)) is None or home.problem:  # the group may have moved meanwhile
                    home = self._homes[group] = usable[next(self._turns) % len(usable)]
            try:
                if answer := await home.sample(request):
                    self._waited = False
                    return answer
            except UnansweredError as error:
                if (failures := failures + 1) > self._settings.retries:
                    raise ServerError(f"{error} (tried {failures} times)") from None
                await asyncio.sleep(0 if home.problem else min(FIRST_PAUSE * 2**failures, LONGEST_PAUSE))

    async def _usable(self) -> list[Replica]:
        """The replicas that are not set aside. An outage is waited for once, not again by each later request."""
        replicas = self._replicas

        def decided() -> bool:
            return any(not r.problem for r in replicas) or all(r.gone for r in replicas)

        if not (decided() or self._waited):
            with suppress(TimeoutError):
                async with patience(self._settings.wait):
                    await self._wanted.changes.until(decided)
        usable = [replica for replica in replicas if not replica.problem]
        self._waited = not usable
        if not usable:
            raise ServerError(f"no {self._api.name} replica is left, and none came back: {replicas[0].problem}")
        return usable

    def describe(self) -> dict[str, Any]:
        return {
            "engine": self._api.name,
            "launch": None if self._settings.urls else self._settings.launch,
            "weights": "adapter" if self._publisher.lora_rank else "bf16" if self._publisher.bf16 else "fp32",
            "replicas": [replica.describe() for replica in self._replicas],
        }

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self._replicas))
        await asyncio.to_thread(self._publisher.close)
