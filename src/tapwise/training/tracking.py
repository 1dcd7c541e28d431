"""A copy of a run's metrics on Weights & Biases. Whatever goes wrong there, training goes on."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from tapwise.core.files import atomic
from tapwise.core.redaction import blank, redact, secrets_in
from tapwise.core.settings import flatten
from tapwise.training.recipe import Recipe

log = logging.getLogger(__name__)

_ID = "wandb_id.txt"
_SECONDS = 60.0  # for logging in, for starting, and for the last upload


class Tracker:
    """A context manager. Without `wandb.project` it does nothing, and wandb is never imported."""

    def __init__(self, recipe: Recipe, out: Path) -> None:
        self._recipe, self._out = recipe, out
        self._run: Any = None
        self._failed = False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            log.warning("W&B failed, and gets no more of this run's metrics: %s: %s", type(error).__name__, error)

    def __enter__(self) -> Self:
        self._argv = sys.argv
        if self._recipe.wandb.project:
            # W&B uploads the command line, where `--set` may hold a key.
            sys.argv = [blank(word, secrets_in(self._recipe.model_dump())) for word in redact(sys.argv)]
            with self._guarded():
                self._start()
        return self

    def _start(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (path := self._out / _ID).exists():
            with atomic(path) as partial:
                partial.write_text(secrets.token_hex(8), encoding="utf-8")
        limits = dict.fromkeys(("login_timeout", "init_timeout", "finish_timeout"), _SECONDS)
        self._run = wandb.init(
            **self._recipe.wandb.model_dump() | {"name": self._recipe.wandb.name or self._out.resolve().name},
            id=path.read_text(encoding="utf-8-sig").strip(),
            resume="allow",
            reinit="create_new",  # leaves alone a run that the user's own program has open
            dir=self._out,
            save_code=False,  # with it go the script and the changes to tracked files, such as the recipe
            config=self._recipe.table(),
            settings=wandb.Settings(console="off", **limits),
        )
        # W&B's own step may never go back, and a resumed run repeats the updates since its checkpoint.
        for stage in self._recipe.stages:
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/update")

    def log(self, stage: str, update: int, metrics: dict[str, float]) -> None:
        if self._run and not self._failed:
            with self._guarded():
                self._run.log(dict(flatten({"update": update, **metrics}, f"{stage}/")))

    def summarise(self, results: list[dict[str, Any]]) -> None:
        if self._run and not self._failed:
            with self._guarded():
                for result in results:
                    scores = {name: result.get(name) for name in ("success", "mean_score")}
                    scores["sop"] = (result.get("sop") or {}).get("score")
                    self._run.summary.update(
                        {f"test/{result['name']}/{name}": value for name, value in scores.items() if value is not None}
                    )

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._run:
            with suppress(Exception) if self._failed else self._guarded():
                self._run.finish(exit_code=int(error is not None))
        sys.argv = self._argv
