"""What the page can ask for, and what it is told. A person and the agents take turns on one episode."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import Field

from tapwise.core import Action, ConfigError, Episode, Reply, Screenshot, Step
from tapwise.core.seeds import SEEDS
from tapwise.core.settings import Settings
from tapwise.data.geometry import misplaced
from tapwise.play.attempt import Attempt
from tapwise.play.demonstrations import Demonstrations
from tapwise.play.phones import MAX_TEXT, Choice, Game, Phone
from tapwise.policies.base import Policy

PERSON = "person"


class Command(Settings):
    revision: str  # of the state that the page showed, so that a stale tab cannot tap a screen that it never saw
    action: dict[str, Any] | None = None
    thought: str = Field(default="", max_length=MAX_TEXT)
    agent: str = ""
    success: bool | None = None


class Session:
    def __init__(self, phone: Phone, agents: Mapping[str, Policy], out: Demonstrations, first: Choice | None) -> None:
        self._phone, self._agents, self._out, self._first = phone, agents, out, first
        self._attempt: Attempt | None = None
        self._proposal: tuple[str, Step] | None = None
        self._revision = ""
        self._lock = asyncio.Lock()
        described = {key: agent.describe() for key, agent in agents.items()}  # a server is asked, outside any loop
        names = {key: facts.get("model_name") or facts["name"] for key, facts in described.items()}
        self.offer = phone.describe() | {"agents": names, "out": str(out.path), "max_text": MAX_TEXT}

    async def look(self) -> dict[str, Any]:
        async with self._lock:
            if self._first and not self._attempt:
                await self._begin(self._first)
            return self._state()

    async def start(self, body: Any) -> dict[str, Any]:
        async with self._lock:
            await self._begin(Choice.parse(body, "start"))
            return self._state()

    async def do(self, verb: str, body: Any) -> dict[str, Any]:
        verbs = {
            "act": self._act,
            "propose": self._propose,
            "accept": self._accept,
            "undo": self._undo,
            "judge": self._judge,
            "save": self._save,
        }
        if verb not in verbs:
            raise ConfigError(f"unknown request {verb!r:.60}")
        command = Command.parse(body, verb)
        async with self._lock:
            if not self._attempt or command.revision != self._revision:
                raise ConfigError("the page was out of date, so nothing was done")
            await verbs[verb](self._attempt, command)
            self._revision = secrets.token_hex(8)
            return self._state()

    def screenshot(self, digest: str) -> Screenshot | None:
        seen = [self._attempt.observation, *(s.observation for _, s in self._attempt.moves)] if self._attempt else []
        return next((one.screenshot for one in seen if one and one.screenshot.digest == digest), None)

    async def _begin(self, choice: Choice) -> Attempt:
        game = self._phone.game(choice)
        if self._attempt:
            await self._attempt.abandon()
        self._attempt, self._proposal, self._revision = Attempt(game), None, secrets.token_hex(8)
        await self._attempt.settle()
        return self._attempt

    async def _move(self, attempt: Attempt, player: str, reply: Reply) -> None:
        """Refuses what would make a saved file unreadable."""
        size = attempt.waiting().observation.screenshot.size
        if not reply.action:
            raise ConfigError(f"the reply has no action: {reply.error}")
        for _, problem in misplaced(reply.action, (), size):
            raise ConfigError(problem)
        self._proposal = None
        await attempt.move(player, reply)

    async def _act(self, attempt: Attempt, command: Command) -> None:
        try:
            action = Action.from_json(command.action)
            if len((action.text or "").encode().decode()) > MAX_TEXT:  # half a surrogate pair does not encode
                raise ValueError(f"text may be {MAX_TEXT:,} characters long")
        except ValueError as error:
            raise ConfigError(str(error)) from None
        await self._move(attempt, PERSON, Reply(action, command.thought.strip()))

    async def _propose(self, attempt: Attempt, command: Command) -> None:
        turn = attempt.waiting()
        if not (agent := self._agents.get(command.agent)):
            raise ConfigError(f"there is no agent {command.agent!r:.60}; name a model with --policy")
        acting = agent.act([turn])
        # A local model computes without yielding, and would hold up the screenshots.
        (reply,) = await (asyncio.to_thread(asyncio.run, acting) if agent.batched else acting)
        if reply is None:
            raise ConfigError("the prompt is too long for this model; raise policy.max_prompt_tokens with --set")
        self._proposal = command.agent, Step(turn.observation, reply)

    async def _accept(self, attempt: Attempt, command: Command) -> None:
        if not self._proposal:
            raise ConfigError("no agent has proposed a step")
        await self._move(attempt, self._proposal[0], self._proposal[1].reply)

    async def _undo(self, attempt: Attempt, command: Command) -> None:
        """A task always starts the same, so all but the last step are played again."""
        if not _can_undo(attempt):
            raise ConfigError("there is no step that can be taken back")
        again = await self._begin(attempt.game.choice)
        for player, step in attempt.moves[:-1]:
            await again.move(player, step.reply)

    async def _judge(self, attempt: Attempt, command: Command) -> None:
        if attempt.game.task or attempt.saved or not attempt.episode or command.success is None:
            raise ConfigError("only a finished episode on a device takes your verdict, until it is saved")
        attempt.episode = replace(attempt.episode, reward=float(command.success))

    async def _save(self, attempt: Attempt, command: Command) -> None:
        if attempt.saved or not attempt.episode:
            raise ConfigError("this episode is saved already" if attempt.saved else "only a finished episode is saved")
        if reason := _why_unsavable(attempt.game, attempt.episode):
            raise ConfigError(reason)
        facts = {"suite": attempt.game.choice.suite} if attempt.game.task else {"judged_by": PERSON}
        details = {**attempt.episode.details, **facts, "played_by": sorted({player for player, _ in attempt.moves})}
        episode = replace(attempt.episode, details=details)
        self._out.add(self._phone.to_store(episode))
        attempt.saved = True

    def _state(self) -> dict[str, Any]:
        state = {"revision": self._revision, "count": self._out.count, "steps": []}
        if not (attempt := self._attempt):
            return state
        game, now = attempt.game, attempt.observation
        return state | {
            "choice": game.choice.model_dump(),
            "split": next((split for split, seeds in SEEDS.items() if game.task and game.task.seed in seeds), None),
            "held_out": game.held_out,
            "budget": game.budget,
            "goal": now.goal if now else game.choice.goal,
            "screen": now and _screen(now.screenshot),
            "steps": [_step(*move) for move in attempt.moves],
            "proposal": self._proposal and _step(*self._proposal),
            "playing": attempt.turn is not None,
            "can_undo": _can_undo(attempt),
            "verdict": attempt.episode and _verdict(game, attempt.episode),
            "error": attempt.error,
            "saved": attempt.saved,
        }


def _can_undo(attempt: Attempt) -> bool:
    return bool(attempt.game.task and attempt.moves and not attempt.saved)


def _screen(screenshot: Screenshot) -> dict[str, Any]:
    return {"url": f"screens/{screenshot.digest}.png", "size": screenshot.size}


def _step(player: str, step: Step) -> dict[str, Any]:
    reply = step.reply
    said = {"action": reply.action and reply.action.to_json(), "thought": reply.thought, "text": reply.text}
    return said | {"error": reply.error, "player": player, "screen": _screen(step.observation.screenshot)}


def _why_unsavable(game: Game, episode: Episode) -> str | None:
    if episode.reward is None:
        return "an episode with no verdict is not saved"
    return game.reserved and f"{game.reserved}, so it is not saved"


def _verdict(game: Game, episode: Episode) -> dict[str, Any]:
    return {
        "success": None if episode.reward is None else episode.success,
        "false_claim": episode.false_claim,
        "stop": episode.stop,
        "details": episode.details,
        "unsavable": _why_unsavable(game, episode),
    }
