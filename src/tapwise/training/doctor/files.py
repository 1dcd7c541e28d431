"""A recipe's episode files."""

from functools import partial
from pathlib import Path

from tapwise.core import DataError
from tapwise.data.validation import validate
from tapwise.rollout.pool import Pool
from tapwise.training.dataset import read_examples, read_scorable
from tapwise.training.doctor.findings import Findings, Result, attempt, failed
from tapwise.training.prepare import load_files
from tapwise.training.recipe import Recipe
from tapwise.training.settings import DataFile, EpisodeFile

_SECONDS = 300.0
_LATE = Result("warn", f"not read to the end in {_SECONDS:g} s", "run `tapwise data validate`, which has no time limit")


def check_files(recipe: Recipe, pool: Pool | None) -> Findings:
    named: dict[str, EpisodeFile | None] = {f"data.files.{i}": file for i, file in enumerate(recipe.data.files)}
    named |= {"eval.validation_file": recipe.eval.validation_file, "eval.test_file": recipe.eval.test_file}
    fix = "correct the path, or write the file with `tapwise data record` or `tapwise data convert`"
    findings = {key: attempt(partial(_file, file), fix, _SECONDS, _LATE) for key, file in named.items() if file}
    if not findings:
        return {"data": Result("note", "the recipe reads no episode files")}
    if pool and not failed(findings) and _LATE not in findings.values():
        findings["data"] = attempt(partial(_together, recipe, pool), "change data.files", _SECONDS, _LATE)
    return findings


def _file(file: EpisodeFile) -> Result:
    root = Path(file.image_root).expanduser() if file.image_root else None
    report = validate(Path(file.path).expanduser(), root, swipes=file.swipes, coordinates=file.coordinates)
    detail = f"{file.path}: {report.episodes} episodes, {report.steps} steps"
    if not report.kinds:
        return Result("ok", detail)
    first = next(report.problems(next(iter(report.kinds))))
    detail += f", {report.errors} errors, {report.warnings} warnings, such as "
    detail += f"line {first.line}: {first.reason}" if first.line else first.reason
    fix = f"`tapwise data validate --jsonl {file.path}{f' --image-root {root}' if root else ''}` lists them"
    try:  # training puts up with some errors, and refuses some of what is only a warning
        read_examples(file) if isinstance(file, DataFile) else read_scorable(file)
    except DataError as error:
        return Result("fail", detail, f"{error}\n{fix}")
    return Result("warn", detail, fix)


def _together(recipe: Recipe, pool: Pool) -> Result:
    """Without the comparison with live instances, which would reset a device for each of them."""
    examples, _ = load_files(recipe, pool, probe=False)
    return Result("ok", f"{len(examples)} steps to learn from, apart from the evaluation files and seeds")
