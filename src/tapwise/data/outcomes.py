"""How an episode ended, from whatever its line says of that."""

import json
import re
from typing import Any

from tapwise.core import Action, StopReason
from tapwise.core.actions import is_number
from tapwise.core.types import reaches

_VERDICTS = ("is_successful", "success", "successful", "is_success", "task_success")
_LOST = (StopReason.ENV_ERROR, StopReason.SERVER_ERROR, StopReason.NO_VERDICT, StopReason.STARTS_SOLVED)
_FINISHED = ("", StopReason.TERMINATED, StopReason.ENV_DONE)
# Other tools' words for an outcome. They are too loose to be read as one, and too plain to be passed over.
_FIELD = re.compile(
    r"(?:is|has|was|task|goal|episode|final|eval|_|-| )*(?:(?P<bad>fail(?:ed|ure)?)|status|state|outcome|result|verdict"
    r"|score|succe(?:ss|ssful|eded)|complet(?:e|ed|ion)|finished|done|passed|solved|achieved|correct)",
    re.IGNORECASE,
)
_FAILED = re.compile(
    r"(?:task|goal|_|-| )*(?:fail|error|abort|cancel|crash|timed?.?out|gave.?up|partial|wrong|not[_ -]"
    r"|(?:in|un|im)(?:complet|correct|feasible|success|finished|solved|possible)|(?:false|no|0|0\.\d+)$)",
    re.IGNORECASE,
)


def _hints_at_failure(key: str, value: Any) -> bool:
    if not (field := _FIELD.fullmatch(key)):
        return False
    if isinstance(value, dict):
        return any(_hints_at_failure(*item) for item in value.items())
    if field["bad"]:
        return bool(value) and str(value).lower() not in ("false", "no", "0")
    return value < 1 if isinstance(value, int | float) else bool(_FAILED.match(str(value).strip()))


def outcome(row: dict[str, Any], stop: str, last: Action | None) -> tuple[float | None, float]:
    """The reward, and the lowest one that is a success. Raises ValueError.

    With no verdict and no reward, an episode is a demonstration unless it was cut short or gave up.
    """
    said = {key: value for key, value in row.items() if key.lower() in _VERDICTS and value is not None}
    for key, value in said.items():
        if value not in (True, False):
            raise ValueError(f"{key!r} must be a JSON true or false, not {value!r:.60}")
    successful = all(said.values()) if said else None
    if "reward" in row:
        reward = row["reward"]
    elif not successful and (stop in _LOST or (row.get("error") and not stop)):
        reward = None
    else:
        ended_well = stop in _FINISHED and not (last and last.status == "failure")
        if ended_well and successful is None and (hint := next((k for k in row if _hints_at_failure(k, row[k])), None)):
            raise ValueError(
                f"{hint!r} is {json.dumps(row[hint]):.60}, so it may have failed; add 'is_successful', true or false"
            )
        reward = float(ended_well if successful is None else successful)
    if reward is not None and not is_number(reward):
        raise ValueError(f"'reward' must be a number, not {reward!r:.60}")
    # A success with part of the score comes from an environment with a lower threshold.
    threshold = reward if successful and reward is not None and 0 < reward < 1 else 1.0
    if any(value != reaches(reward, threshold) for value in said.values()):
        stated = said | ({"reward": reward} if "reward" in row else {})
        both = " but ".join(f"{key!r} is {json.dumps(value)}" for key, value in stated.items())
        raise ValueError(f"{both}; mend or remove one")
    return reward, threshold
