"""One judge of the panel: a served model or a local one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError, Observation, Reply, ServerError
from tapwise.core.settings import suggest
from tapwise.core.types import Turn
from tapwise.dialects import Dialect, DialectSettings
from tapwise.dialects.judge import NAME
from tapwise.evaluation.judge.settings import JudgeModel
from tapwise.models.settings import ModelSettings
from tapwise.policies.client import Client, PromptTooLongError
from tapwise.policies.local import LocalPolicy
from tapwise.policies.served import ServedPolicy
from tapwise.policies.settings import choose_dialect

MAX_PROMPT_TOKENS, MAX_REPLY_TOKENS = 16_384, 4_096


def _trained(folder: Path) -> bool:
    return DialectSettings.recorded(folder, "dialect").name == NAME


def _dialect(model: JudgeModel, folder: Path | None) -> Dialect:
    """The chosen keys over those that a trained judge records. For a served one, its folder is the dialect's name."""
    if (name := model.dialect.get("name", NAME)) != NAME:
        named = Path(name).expanduser()
        if not (folder := next(filter(_trained, (named, named / "model") if named.is_dir() else ()), None)):
            raise ConfigError(f"a judge's dialect can only name the folder of a trained judge, which {name!r} is not")
    return choose_dialect(model.dialect | {"name": NAME}, folder)


class Served:
    def __init__(self, model: JudgeModel) -> None:
        client, name = Client(model.policy, model), model.model_name
        chosen = {"dialect": _dialect(model, None).settings.model_dump()}
        if model.probe:
            with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
                name = thread.submit(asyncio.run, _listed_name(client, name)).result()
        limit = model.max_reply_tokens or MAX_REPLY_TOKENS
        options = model.model_copy(update=chosen | {"model_name": name, "max_reply_tokens": limit})
        self.name, self._policy = name or client.url, ServedPolicy(model.policy, 0, options)

    async def ask(self, observation: Observation) -> Reply | None:
        return (await self._policy.act([Turn(observation, (), 0)]))[0]

    def describe(self) -> dict[str, Any]:
        return self._policy.describe()


async def _listed_name(client: Client, name: str | None) -> str:
    try:
        listing = await client.request("models")
        names = [str(entry["id"]) for entry in listing["data"]]
    except ServerError as error:
        raise ConfigError(f"the judge at {error}\nCheck its URL, and that its server is up") from None
    except (LookupError, TypeError, PromptTooLongError):
        raise ConfigError(f"the judge at {client.url} lists no models; check its URL, or set probe = false") from None
    if name is None and len(names) != 1:
        raise ConfigError(f"the judge at {client.url} lists {len(names)} models; name one with model_name")
    if name is not None and name not in names:  # some servers answer to names that they do not list
        body = {"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        try:
            with suppress(ServerError, PromptTooLongError):
                await client.request("chat/completions", body)
        except ConfigError as error:
            raise ConfigError(f"the judge at {error}: {suggest(name, names):.300}") from None
    return name or names[0]


class Local:
    """Loads on first use, and answers on a thread of its own so that devices are not kept waiting."""

    def __init__(self, model: JudgeModel) -> None:
        from tapwise.models.folders import find, weights_digest

        folder = find(model.policy)
        self.name, self._weights, self._dialect = model.policy, weights_digest(folder), _dialect(model, folder)
        limits = {"max_prompt_tokens": MAX_PROMPT_TOKENS, "max_reply_tokens": MAX_REPLY_TOKENS}
        base = ModelSettings.recorded(folder, "model") if _trained(folder) else ModelSettings.parse(limits, "judge")
        chosen = model.model_dump(include={*limits, "device", "tile_pixels", "quantize"}, exclude_none=True)
        self._settings = base.model_copy(update={"path": model.policy, **chosen})
        self._thread = ThreadPoolExecutor(1)

    @cached_property
    def _policy(self) -> LocalPolicy:
        from tapwise.models.vlm import Vlm

        return LocalPolicy(Vlm(self._settings, trains=False), self._dialect)

    async def ask(self, observation: Observation) -> Reply | None:
        turns = [Turn(observation, (), 0)]
        return (await asyncio.wrap_future(self._thread.submit(lambda: asyncio.run(self._policy.act(turns)))))[0]

    def describe(self) -> dict[str, Any]:
        model = self._settings.model_dump(include={"max_prompt_tokens", "max_reply_tokens", "tile_pixels"})
        dialect = self._dialect.settings.model_dump()
        return {"name": self.name, "weights": self._weights[:16], "model": model, "dialect": dialect}
