"""The command for UI-S1's SOP evaluators."""

from typing import Any, Literal

from tapwise.interop.commands.location import Count, Location, Text, absolute, anchored, is_here
from tapwise.interop.commands.shell import Command, call, command, flags


class EvalSettings(Location):
    jsonl_file: Text
    output_dir: Text
    model_name: Text
    evaluator: Literal["qwenvl", "agentcpm", "os-atlas-7b", "os-genesis-7b", "ui-tars-7b"] = "qwenvl"
    n_history_image_limit: Count | None = None
    max_workers: Count = 4


def eval_command(**options: Any) -> Command:
    """`options` are the flags of `tapwise command eval`, with underscores."""
    job = EvalSettings.parse(options, "command eval")
    takes_limit = job.evaluator == "qwenvl"
    arguments = {
        "--jsonl_file": anchored(job.jsonl_file),
        "--output_dir": absolute(job.output_dir) if is_here(job.jsonl_file) else job.output_dir,
        "--model_name": job.model_name,
        "--n_history_image_limit": (job.n_history_image_limit or 2) if takes_limit else None,
        "--max_workers": job.max_workers,
    }
    notes = ["The evaluator calls http://localhost:8000/v1, and appends to the results of any earlier run."]
    if not takes_limit:
        notes.append(
            f"As released, the {job.evaluator} evaluator cannot start. Remove the stray quote on line 93 of "
            "evaluation/agentcpm_utils.py, and mend the path /evaluation/agentcpm_schema.json in evaluation/*_utils.py."
        )
        if job.n_history_image_limit:
            notes.append("--n-history-image-limit is left out: only the qwenvl evaluator takes it.")
    elif "/" in job.model_name:
        notes.append("The results file is named after the model, so a name with / needs its folder in --output-dir.")
    notes.append("`tapwise sop` scores the same file against any server, without UI-S1 or verl.")
    return command([*job.enter("ui-s1"), call(f"python3 evaluation/eval_{job.evaluator}.py", flags(arguments))], notes)
