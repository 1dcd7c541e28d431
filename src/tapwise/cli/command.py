"""The `command` commands."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Context, Option

command = typer.Typer(help="Print a UI-S1 or verl command line. Nothing is started.", no_args_is_help=True)

Target = Annotated[str, Option(help="ui-s1, the fork in the MobileAgent repository, or verl, version 0.9.1.")]
RepoRoot = Annotated[str | None, Option(help="The MobileAgent checkout, or verl's for --target verl.")]
RepoRootEnv = Annotated[str, Option(help="Without --repo-root, the variable that names the MobileAgent checkout.")]
Workdir = Annotated[str | None, Option(help="The folder to run in, instead of REPO_ROOT/UI-S1.")]
OneLine = Annotated[bool, Option("--one-line", help="Print the command without line breaks.")]


def _print(build: Callable[..., Any], context: Context) -> None:
    """The command goes to stdout and the notes to stderr, so that stdout can be piped to a shell."""
    given = {name: value for name, value in context.params.items() if value not in (None, ())}
    one_line = given.pop("one_line")
    built = build(**{name: list(value) if isinstance(value, tuple) else value for name, value in given.items()})
    for note in built.notes:
        print(f"note: {note}", file=sys.stderr)
    print(built.one_line if one_line else built.text)


@command.command()
def train(
    context: Context,
    train_files: Annotated[list[str], Option(help="The training file. verl takes several: repeat the flag.")],
    model_path: Annotated[str, Option(help="A model folder or hub id.")],
    val_files: Annotated[list[str] | None, Option(help="Without it, validation is off.")] = None,
    target: Target = "ui-s1",
    algorithm: Annotated[str | None, Option(help="ui-s1, grpo, dapo or ppo. Default: ui-s1, or grpo on verl.")] = None,
    preset: Annotated[str, Option(help="uis1-7b or uis1-32b. Any other text only names the run.")] = "uis1-7b",
    engine: Annotated[str, Option(help="vllm or sglang.")] = "vllm",
    gpus_per_node: int = 8,
    nnodes: int = 1,
    train_batch_size: Annotated[int | None, Option(help="Tasks in an update. By default, 8 a node.")] = None,
    val_batch_size: Annotated[int | None, Option(help="By default, 8 train batches.")] = None,
    rollouts: Annotated[int | None, Option(help="For each task. By default 8, or 1 for ppo.")] = None,
    max_prompt_length: int = 12288,
    max_response_length: int = 512,
    gamma: Annotated[float | None, Option(help="By default, 0.5 for ui-s1 and 1 for ppo.")] = None,
    patch_threshold: Annotated[int | None, Option(help="Patches for a rollout: 2 by default, -1 for any.")] = None,
    mode: Annotated[str | None, Option(help="mean_std_norm (the default) or mean_norm.")] = None,
    filter_groups: Annotated[bool | None, Option(help="Dynamic sampling. On for ui-s1 and dapo.")] = None,
    std_threshold: Annotated[float | None, Option(help="UI-S1's filter: 0.3 for ui-s1, or else 0.1.")] = None,
    project_name: str | None = None,
    experiment_name: Annotated[str | None, Option(help="By default, PRESET_ALGORITHM.")] = None,
    config_path: Annotated[str | None, Option(help="Hydra's config folder.")] = None,
    config_name: Annotated[str | None, Option(help="By default, traj_grpo or verl's ppo_trainer.")] = None,
    extra: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A Hydra override. Repeatable.")] = None,
    repo_root: RepoRoot = None,
    repo_root_env: RepoRootEnv = "MOBILE_AGENT_REPO",
    workdir: Workdir = None,
    one_line: OneLine = False,
) -> None:
    """Print a training command for UI-S1's traj_grpo or for verl."""
    from tapwise.interop.commands import train_command

    _print(train_command, context)


@command.command("eval")
def evaluate(
    context: Context,
    jsonl_file: Annotated[str, Option(help="The episodes to score.")],
    output_dir: Annotated[str, Option()],
    model_name: Annotated[str, Option(help="The name that the server knows the model by.")],
    evaluator: Annotated[str, Option(help="qwenvl, agentcpm, os-atlas-7b, os-genesis-7b or ui-tars-7b.")] = "qwenvl",
    n_history_image_limit: Annotated[int | None, Option(help="For qwenvl only. By default, 2.")] = None,
    max_workers: int = 4,
    repo_root: RepoRoot = None,
    repo_root_env: RepoRootEnv = "MOBILE_AGENT_REPO",
    workdir: Workdir = None,
    one_line: OneLine = False,
) -> None:
    """Print a command for UI-S1's SOP evaluator. `tapwise sop` needs no UI-S1."""
    from tapwise.interop.commands import eval_command

    _print(eval_command, context)


@command.command()
def merge(
    context: Context,
    local_dir: Annotated[str, Option(help="An actor folder, or a folder above it. Checked if it is on this machine.")],
    target: Target = "ui-s1",
    operation: Annotated[str, Option(help="merge or test.")] = "merge",
    backend: Annotated[str | None, Option(help="fsdp or megatron. By default the checkpoint's, or fsdp.")] = None,
    target_dir: Annotated[str | None, Option(help="By default, actor-merged beside the actor folder.")] = None,
    test_hf_dir: Annotated[str | None, Option(help="The model that --operation test compares with.")] = None,
    hf_model_path: Annotated[str | None, Option(help="The base model, if the checkpoint has no config.")] = None,
    hf_upload_path: Annotated[str | None, Option(help="A hub repository for the merged model.")] = None,
    private: Annotated[bool, Option("--private", help="Make that repository private.")] = False,
    tie_word_embedding: Annotated[bool, Option("--tie-word-embedding", help="For Megatron.")] = False,
    is_value_model: Annotated[bool, Option("--is-value-model", help="For Megatron.")] = False,
    repo_root: RepoRoot = None,
    repo_root_env: RepoRootEnv = "MOBILE_AGENT_REPO",
    workdir: Workdir = None,
    one_line: OneLine = False,
) -> None:
    """Print a command for UI-S1's or verl's merger. `tapwise checkpoint merge` needs neither."""
    from tapwise.interop.commands import merge_command

    _print(merge_command, context)
