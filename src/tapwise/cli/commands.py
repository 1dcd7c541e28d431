"""Each command imports what it needs when it runs, so that `--help` is quick."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from tapwise.core import ConfigError

app = typer.Typer(
    help="Train and evaluate agents that operate a phone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data = typer.Typer(help="Work with episode files.", no_args_is_help=True)
app.add_typer(data, name="data")

Out = Annotated[Path, Option(help="The output folder.")]
EnvName = Annotated[str, Option("--env", help="sim, miniwob or module:attribute.")]
Suite = Annotated[str | None, Option(help="The simulator's task suite.")]
PolicyName = Annotated[str, Option("--policy", help="A model folder or hub id, pocket, expert, random or noop.")]
Episodes = Annotated[int, Option(min=1, help="Spread evenly over the templates.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as rl.updates=50.")
]
EnvSets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change an env key, such as env.devices=64.")
]


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Values are TOML; what is not is taken as text, so paths need no quotes."""
    overrides = {}
    for assignment in assignments or []:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise ConfigError(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            overrides[key] = tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")[
                "value"
            ]
        except (ValueError, RecursionError):
            overrides[key] = text
    return overrides


def _env(name: str, suite: str | None, assignments: list[str] | None) -> dict[str, Any]:
    from tapwise.core.settings import assign

    table = {
        "env": {
            "name": name,
            "options": {"suite": suite} if suite else {},
            **({"devices": 64} if name == "sim" else {}),
        }
    }
    assign(table, _overrides(assignments))
    if others := table.keys() - {"env"}:
        raise ConfigError(f"--set takes keys that start with 'env.' here, not {others.pop()!r}")
    return table["env"]


def _show(rows: list[dict[str, Any]], heading: str) -> None:
    table = Table(
        heading, "success", "95% interval", "episodes", "device errors", *(["seconds"] if "seconds" in rows[0] else [])
    )
    for row in rows:
        cells = [
            row["name"],
            f"{row['success']:.3f}",
            "{:.3f} to {:.3f}".format(*row["interval"]),
            row["episodes"],
            row["env_errors"],
        ]
        table.add_row(*map(str, cells), *([f"{row['seconds']:.0f}"] if "seconds" in row else []))
    Console(markup=False).print(table)


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A TOML file, or quickstart, smoke or miniwob.")], out: Out, sets: Sets = None
) -> None:
    """Run a recipe. The same command again resumes it."""
    from tapwise import training

    _show(training.train(recipe, out, _overrides(sets))["stages"], "stage")
    for name in ("model", "learning_curve.png", "before_after.gif", "summary.json"):
        print(out / name)


@app.command()
def quickstart(
    out: Annotated[Path | None, Option(help="By default, runs/quickstart-SEED.")] = None, seed: int = 0
) -> None:
    """Train the pocket model on the simulated phone: SFT, reasoning SFT, then AdaGRPO."""
    train("quickstart", out or Path(f"runs/quickstart-{seed}"), [f"seed={seed}"])


@app.command("eval")
def evaluate(
    policy: PolicyName,
    out: Out,
    env: EnvName = "sim",
    suite: Suite = None,
    episodes: Episodes = 120,
    seed: int = 0,
    temperature: Temperature = 0,
    sets: EnvSets = None,
) -> None:
    """Score a policy on unseen instances."""
    from tapwise import evaluation

    summary = evaluation.evaluate(policy, out, _env(env, suite, sets), episodes, seed, "test", temperature)
    _show([summary | {"name": policy}], "policy")


@data.command()
def record(
    out: Out,
    policy: PolicyName = "expert",
    env: EnvName = "sim",
    suite: Suite = None,
    episodes: Episodes = 120,
    seed: int = 0,
    temperature: Temperature = 0,
    sets: EnvSets = None,
) -> None:
    """Record a policy on training instances, as an episode file to train on."""
    from tapwise import evaluation

    summary = evaluation.evaluate(policy, out, _env(env, suite, sets), episodes, seed, "train", temperature)
    _show([summary | {"name": policy}], "policy")
    print(out / "episodes.jsonl")


@app.command("check-env")
def check_env(env: Annotated[str, Argument(help="sim, miniwob or module:attribute.")], sets: EnvSets = None) -> None:
    """Check that an environment follows the protocol."""
    from tapwise import envs
    from tapwise.envs.settings import EnvSettings
    from tapwise.rollout.pool import Pool

    with Pool(EnvSettings.parse(_env(env, None, sets), "env")) as pool:
        pool.runner.run(envs.check_env(pool.envs[0]))
    print(f"{env} follows the protocol")


@app.command("build-pocket")
def build_pocket(out: Out, seed: int = 0, steps: Annotated[int, Option(min=1)] = 2500) -> None:
    """Pretrain the pocket model from scratch."""
    from tapwise.training.pocket import pretrain

    print(f"{out}: answers {pretrain.build_pocket(out, seed, steps):.1%} of fresh reading questions")
