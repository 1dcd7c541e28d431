"""Reads episode files: ours and UI-S1's."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

from tapwise.core import Action, DataError, Episode, Observation, Reply, Screenshot, Step, StopReason, Task
from tapwise.core.actions import Box, is_number
from tapwise.core.uitree import read_nodes
from tapwise.data.writing import FORMAT_VERSION

MAX_LINE = 64 << 20  # characters
_SHOWN = 20  # problems in one message


def read_episodes(path: Path, image_root: Path | None = None, check_images: bool = True) -> list[Episode]:
    """All episodes of a JSONL file, or of an output folder. One DataError lists the lines that have problems.

    A screenshot's path is relative to the file. Under `image_root`, the longest tail of it that exists is taken.
    """
    path = path / "episodes.jsonl" if path.is_dir() else path
    screenshot = cache(partial(_screenshot, path.parent, image_root, check_images, {}))
    episodes, problems = [], []
    for number, line in _lines(path):
        try:
            episodes.append(_episode(json.loads(line), screenshot, f"{path}:{number}"))
        except json.JSONDecodeError as error:
            problems.append(f"{path}:{number}: not JSON ({error.msg}, column {error.colno}); a line holds one episode")
        except RecursionError:
            problems.append(f"{path}:{number}: nested too deeply")
        except ValueError as error:
            problems.append(f"{path}:{number}: {error}")
    if problems:
        more = [f"and {len(problems) - _SHOWN} more lines"] if len(problems) > _SHOWN else []
        raise DataError("\n".join(problems[:_SHOWN] + more))
    return episodes


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise DataError(f"{path}:{number}: the line is longer than {MAX_LINE:,} characters")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _screenshot(folder: Path, root: Path | None, check: bool, taken: dict[Path, list[str]], name: str) -> Screenshot:
    parts = [part for part in PureWindowsPath(name).parts if part != PureWindowsPath(name).anchor]
    candidates = [root.joinpath(*parts[i:]) for i in range(len(parts))] if root else []
    for candidate in [*candidates, folder / name.replace("\\", "/")] if check else []:
        try:
            if candidate.is_file() and (screenshot := Screenshot(candidate)).size:
                if candidate in candidates and taken.setdefault(candidate, parts) != parts:
                    raise ValueError(f"{name!r} and another screenshot would both be {candidate}; keep their folders")
                return screenshot
        except (DataError, OSError) as error:
            raise ValueError(str(error)) from None
    if check:
        raise ValueError(f"screenshot {name!r} is not {f'under {root}' if root else 'there; set an image root'}")
    return Screenshot(folder / name)


def _optional(row: dict[str, Any], key: str, kind: type) -> Any:
    value = row.get(key)
    if value is not None and type(value) is not kind:
        raise ValueError(f"{key!r} must be a JSON {_KINDS[kind]}, not {value!r:.60}")
    return value


_KINDS = {str: "string", int: "integer", bool: "true or false", dict: "object", list: "list"}


def _episode(row: Any, screenshot: Any, source: str) -> Episode:
    if not isinstance(row, dict):
        raise ValueError("an episode is an object with 'goal' and 'steps'")
    if (_optional(row, "format_version", int) or 1) > FORMAT_VERSION:
        raise ValueError(f"format version {row['format_version']} needs a newer tapwise")
    goal, stop = _optional(row, "goal", str) or "", _optional(row, "stop_reason", str)
    rows = _optional(row, "steps", list) or []
    if not goal.strip() and stop != StopReason.ENV_ERROR:
        raise ValueError("'goal' is missing or blank")
    if not rows and stop not in (StopReason.ENV_ERROR, StopReason.PROMPT_TOO_LONG, StopReason.ENV_DONE):
        raise ValueError("'steps' is missing or empty")
    steps = []
    for number, step in enumerate(rows, 1):
        try:
            steps.append(_step(step, goal, screenshot))
        except ValueError as error:
            raise ValueError(f"step {number}: {error}") from None
    successful = _optional(row, "is_successful", bool)
    reward = row.get("reward", float(successful is not False))
    if reward is not None and not is_number(reward):
        raise ValueError(f"'reward' must be a number, not {reward!r:.60}")
    if successful is not None and successful != (reward is not None and reward > 0.5):
        raise ValueError(
            f"'is_successful' is {json.dumps(successful)} but 'reward' is {json.dumps(reward)}; mend or remove one"
        )
    template, seed = _optional(row, "template", str), _optional(row, "seed", int)
    task = Task(template, seed) if template and seed is not None else None
    env, error_text = _optional(row, "env", str), _optional(row, "error", str)
    return Episode(
        goal, tuple(steps), reward, StopReason(stop.lower()) if stop else None, task, env, error_text, source
    )


def _step(row: Any, goal: str, screenshot: Any) -> Step:
    if not isinstance(row, dict) or not _optional(row, "screenshot", str):
        raise ValueError("a step is an object with 'screenshot' and 'action_content'")
    content, error = _optional(row, "action_content", dict), _optional(row, "error", str)
    if content is None and not error:
        raise ValueError("'action_content' is missing")
    thought = _optional(row, "thought", str) or _optional(row, "motivation", str) or ""
    reply = Reply(
        None if content is None else Action.from_json(content), thought, _optional(row, "reply", str) or "", error
    )
    if tree := _optional(row, "ui_tree", str):
        read_nodes(tree)
    boxes = _optional(_optional(row, "check_options", dict) or {}, "candidate_bbox", list) or []
    boxes = [*boxes, *([content["bbox"]] if content and content.get("bbox") else [])]
    observation = Observation(goal, screenshot(row["screenshot"]), tree, _optional(row, "app", str))
    return Step(observation, reply, tuple(map(_box, boxes)))


def _box(value: Any) -> Box:
    if not (isinstance(value, list) and len(value) == 4 and all(map(is_number, value))):
        raise ValueError(f"a box is [x1, y1, x2, y2], not {value!r:.60}")
    return value[0], value[1], value[2], value[3]
