"""Asks every judge, and counts their votes."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tapwise.core import Episode, Observation, ServerError, StopReason
from tapwise.evaluation.judge.members import Local, Served
from tapwise.evaluation.judge.settings import JudgeSettings
from tapwise.evaluation.judge.trace import TREE_CHARACTERS, observe, step_list
from tapwise.policies import is_url
from tapwise.rollout.episode import Judge

KEY = "vlm_judge"  # of an episode's details


def majority(verdicts: Sequence[int | None], min_votes: int = 1) -> int | None:
    """What more than half of the panel said, counting the judges that gave no verdict. None if there is none."""
    yes, no = verdicts.count(1), verdicts.count(0)
    return int(yes > no) if 2 * max(yes, no) > len(verdicts) and yes + no >= min_votes else None


def has_majority(details: Mapping[str, Any]) -> bool:
    """False for a stored episode whose judges' votes do not carry a verdict."""
    votes = details.get(KEY, {}).get("votes")
    return not votes or majority([vote["verdict"] for vote in votes]) is not None


class Panel:
    def __init__(self, settings: JudgeSettings) -> None:
        self._min_votes = settings.min_votes
        self._members = [Served(model) if is_url(model.policy) else Local(model) for model in settings.models]
        self.names = [member.name for member in self._members]

    async def score(self, episode: Episode, earlier: Sequence[dict[str, Any]] = ()) -> Episode:
        """A judge that gave a verdict among the `earlier` votes is not asked again."""
        given = {seat: vote for seat, vote in enumerate(earlier) if vote["verdict"] is not None}
        if episode.steps and (missing := [seat for seat in range(len(self._members)) if seat not in given]):
            observation = await asyncio.to_thread(observe, episode)
            new = await asyncio.gather(*(_vote(self._members[seat], episode, observation) for seat in missing))
            given.update(zip(missing, new, strict=True))
        votes = [given[seat] for seat in sorted(given)]
        verdict = majority([vote["verdict"] for vote in votes], self._min_votes) if episode.steps else 0
        details = {**episode.details, KEY: {"verdict": verdict, "votes": votes, "stop_reason": episode.stop}}
        if verdict is not None:
            return replace(episode, reward=float(verdict), details=details)
        reasons = [f"{vote['judge']}: {vote.get('error') or vote['verdict']}" for vote in votes]
        error = f"no verdict ({'; '.join(reasons)})"
        return replace(episode, reward=None, stop=StopReason.NO_VERDICT, error=error, details=details)

    def describe(self) -> dict[str, Any]:
        return {"models": [member.describe() for member in self._members], "min_votes": self._min_votes}


async def _vote(member: Served | Local, episode: Episode, observation: Observation) -> dict[str, Any]:
    """A prompt that is too long is sent again with shorter outlines, then with none."""
    vote: dict[str, Any] = {"judge": member.name, "verdict": None}
    try:
        reply = await member.ask(observation)
        for characters in (TREE_CHARACTERS // 4, 0):
            if reply:
                break
            if (tree := await asyncio.to_thread(step_list, episode.steps, characters)) != observation.tree:
                vote["shortened"] = True
                reply = await member.ask(observation := replace(observation, tree=tree))
    except ServerError as error:
        return vote | {"error": str(error), "server_error": True}
    if reply is None:
        return vote | {"error": "the prompt is too long, even with no outlines; lower its dialect.max_pixels"}
    outcome = {"verdict": int(reply.action.text == "1")} if reply.action else {"error": reply.error}
    return vote | outcome | {"reply": reply.text}


def make_judge(settings: JudgeSettings) -> Judge | None:
    """None if no model is named. A model that cannot be found is refused now; a local one loads on first use."""
    return Panel(settings) if settings.models else None
