"""Has a served model write training goals for AndroidLab's apps. It is never shown the benchmark's tasks."""

import asyncio
import json
import logging
import re
from collections import Counter
from contextlib import suppress
from itertools import chain, count, zip_longest
from pathlib import Path
from random import Random
from typing import Any

from tapwise.core import ConfigError, ServerError
from tapwise.core.progress import Bar, progress_bar
from tapwise.core.seeds import derive_seed
from tapwise.envs.androidlab.checkout import Checkout
from tapwise.envs.androidlab.goals import Goal, benchmark_words, near, words, write_goals
from tapwise.policies.client import Client, PromptTooLongError
from tapwise.policies.settings import PolicyOptions

log = logging.getLogger(__name__)

_ASKED, _SHOWN = 20, 40  # goals in a reply, and earlier ones in a prompt
_PATIENCE = 4  # replies running that bring nothing new, before an app is given up
_ABOUT = {
    "com.rammigsoftware.bluecoins": "a ledger of personal income and spending",
    "com.skuld.calendario": "a simple calendar",
    "com.aldiko.android": "an e-book library and reader",
    "com.google.android.deskclock": "Google's clock",
    "com.google.android.contacts": "Google's address book",
    "com.mapswithme.maps.pro": "offline maps, here of the San Francisco Bay Area",
    "com.Project100Pi.themusicplayer": "a player for local music files",
    "com.android.settings": "Android 13's system settings",
    "us.zoom.videomeetings": "video meetings",
}
_PROMPT = """Write {asked} practice tasks for an agent that operates the Android app "{app}" ({about}).

The phone is offline, no account is signed in, and the date is 10 May 2024. Each task:
- is one request, as the phone's owner would word it, with every name and value spelled out;
- takes 3 to 15 taps, all inside this app, and relies on no particular data being there already;
- has a result that can be seen on the screen;
- uses another feature than the rest, or combines features in another way.
{earlier}
Reply with a JSON array of strings."""
_STRING = r'"(?:[^"\\]|\\.)*+"'
_ARRAY = re.compile(rf"\[\s*+{_STRING}(?:\s*+,\s*+{_STRING})*+\s*+\]")


def _proposals(reply: Any) -> list[str]:
    match reply:
        case {"choices": [{"message": {"content": str(text)}}, *_]}:
            with suppress(ValueError, IndexError):
                return json.loads(_ARRAY.findall(text.rpartition("</think>")[2])[-1], strict=False)
    return []


class _Writer:
    def __init__(self, checkout: Checkout, client: Client, model: str, wanted: int, seed: int, bar: Bar) -> None:
        self._checkout, self._client, self._model, self._seed, self._bar = checkout, client, model, seed, bar
        self._wanted, self._benchmark, self._taken = wanted, benchmark_words(checkout), dict[frozenset[str], str]()
        self.kept: dict[str, list[Goal]] = {app: [] for app in checkout.packages}
        self.dropped = Counter[str]()

    async def write(self, concurrency: int) -> None:
        """In rounds of a request for each app, so that the file does not depend on which reply comes first."""
        dry, slots = Counter[str](), asyncio.Semaphore(concurrency)
        for turn in count():
            apps = [app for app in self.kept if dry[app] < _PATIENCE]
            if not apps or len(self._taken) >= self._wanted:
                return
            replies = await asyncio.gather(*(self._ask(app, turn, slots) for app in apps))
            for app, texts in zip(apps, replies, strict=True):
                dry[app] = 0 if [text for text in texts if self._keep(app, text)] else dry[app] + 1

    async def _ask(self, app: str, turn: int, slots: asyncio.Semaphore) -> list[str]:
        seed, package, kept = derive_seed(self._seed, app, turn), self._checkout.packages[app], self.kept[app]
        shown = "".join(f"- {goal.goal}\n" for goal in Random(seed).sample(kept, min(_SHOWN, len(kept))))
        earlier = shown and f"\nThese exist already, so write others:\n{shown}"
        prompt = _PROMPT.format(asked=_ASKED, app=app, about=_ABOUT.get(package, package), earlier=earlier)
        body = {"model": self._model, "messages": [{"role": "user", "content": prompt}], "seed": seed % 2**31}
        async with slots:
            texts = _proposals(await self._client.request("chat/completions", body | {"temperature": 1.0}))
        self.dropped["unusable replies"] += not texts
        return texts[:_ASKED]

    def _keep(self, app: str, text: str) -> bool:
        try:
            goal = Goal(app=app, goal=text)
        except ValueError:
            self.dropped["unusable goals"] += 1
            return False
        for reason, others in (("like a benchmark task", self._benchmark), ("like an earlier goal", self._taken)):
            if near(goal.goal, others):
                self.dropped[reason] += 1
                return False
        self.kept[app].append(goal)
        self._taken[words(goal.goal)] = app
        self._bar.advance()
        return True


def generate_goals(
    checkout: str | Path, url: str, out: Path, train: int, validation: int, seed: int, options: dict[str, Any]
) -> dict[str, int]:
    """Write the goals to `out`. Returns how many each split has, and how many were dropped for each reason."""
    chosen, lab, wanted = PolicyOptions.parse(options, "policy"), Checkout(checkout), train + validation
    if not chosen.model_name:
        raise ConfigError("name the model that writes the goals with --model-name")
    if out.exists():
        raise ConfigError(f"{out} exists already; choose another file")
    out.parent.mkdir(parents=True, exist_ok=True)
    with progress_bar("goals", wanted) as bar:
        writer = _Writer(lab, Client(url, chosen), chosen.model_name, wanted, seed, bar)
        try:
            asyncio.run(writer.write(chosen.concurrency))
        except PromptTooLongError:
            raise ConfigError(f"the context of {chosen.model_name} is too short for {_SHOWN} goals") from None
        except ServerError as error:
            if not any(writer.kept.values()):
                raise
            log.warning("stopped early: %s", error)
    goals = [goal for goal in chain(*zip_longest(*writer.kept.values())) if goal][:wanted]
    if not goals:
        raise ServerError(f"{chosen.model_name} wrote no usable goal: {dict(+writer.dropped)}")
    if len(goals) < wanted:
        log.warning("%s wrote only %d new goals of %d", chosen.model_name, len(goals), wanted)
    held = -(-len(goals) * validation // wanted)
    for index in Random(seed).sample(range(len(goals)), min(held, len(goals) - 1)):
        goals[index] = goals[index].model_copy(update={"split": "validation"})
    write_goals(out, goals)
    return {**Counter(goal.split for goal in goals), **{f"dropped, {k}": n for k, n in (+writer.dropped).items()}}
