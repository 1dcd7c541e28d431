"""MobileRL's reward model, for tasks that have no checker."""

from tapwise.core.settings import Settings
from tapwise.rollout.episode import Judge


class JudgeSettings(Settings):
    reward: bool = False  # in RL, score every training rollout by the judge, also where there is a checker


def make_judge(settings: JudgeSettings) -> Judge | None:
    return None
