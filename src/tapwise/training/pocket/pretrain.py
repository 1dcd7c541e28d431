"""Pretrains the pocket model on reading lessons."""

import logging
import math
import tempfile
from functools import cache
from itertools import islice
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from tapwise.core.seeds import derive_seed
from tapwise.models.settings import ModelSettings
from tapwise.models.shared import SharedPath
from tapwise.models.vlm import Vlm
from tapwise.training.pocket.blank import DIALECT, write_blank
from tapwise.training.pocket.lessons import Lesson, labels, lessons

log = logging.getLogger(__name__)

_BATCH, _LR, _REPORT_EVERY = 16, 2e-3, 100


class _Tutor:
    def __init__(self, vlm: Vlm) -> None:
        assert isinstance(vlm.path, SharedPath)
        self._vlm, self._path = vlm, vlm.path
        self._ids = cache(lambda text: vlm.encoder.encode_reply(text)[:-1])

    def cell_loss(self, batch: list[Lesson]) -> Tensor:
        """Pulls each image token towards the words for what it shows. Without it, reading starts after a long plateau."""
        images = [image for lesson in batch for image in self._vlm.encoder.encode(lesson.prompt).images]
        features = torch.cat(self._path.image_features(images))[:, 0]
        cells = [cell for lesson in batch for cell in lesson.cells]
        rows, tokens = zip(
            *((i, t) for i, cell in enumerate(cells) for word in cell for t in self._ids(word)), strict=True
        )
        return -self._vlm.model.lm_head(features).log_softmax(-1)[list(rows), list(tokens)].mean()

    def answers(self, batch: list[Lesson]) -> tuple[Tensor, float]:
        """The loss on the questions, and the share whose whole answer is more likely than not."""
        sequences, targets = [], []
        for lesson in batch:
            prompt = self._vlm.encoder.encode(lesson.prompt)
            for given, answer in lesson.questions:
                targets.append(self._ids(answer) + ((self._vlm.encoder.end_id,) if answer.endswith(")") else ()))
                sequences.append(prompt.extended(self._ids(given) + targets[-1][:-1]))
        logprobs = self._vlm.logprobs(sequences, targets)
        totals = torch.stack([part.sum() for part in logprobs.detach().split([len(target) for target in targets])])
        return -logprobs.mean(), (totals > math.log(0.5)).float().mean().item()


def build_pocket(out: Path, seed: int, steps: int) -> float:
    """Write the model to `out`. Returns its accuracy on fresh lessons."""
    beside = labels()
    with tempfile.TemporaryDirectory() as blank:
        write_blank(Path(blank), beside, seed)
        vlm = Vlm(ModelSettings(path=blank, device="cpu", train_vision=True))
        tutor, stream = _Tutor(vlm), lessons(Random(derive_seed("pocket", seed)), beside)
        optimizer = torch.optim.AdamW(vlm.trainable.values(), _LR, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
        warm_up, right = steps // 10, 0.0  # the tower learns alone at first, which is much cheaper
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _LR * min((step + 1) / 50, 1, 2 * (1 - step / steps) + 0.01)
            batch = list(islice(stream, _BATCH))
            loss = cell_loss = tutor.cell_loss(batch)
            if step >= warm_up:
                answer_loss, accuracy = tutor.answers(batch)
                loss, right = answer_loss + 0.3 * cell_loss, right + accuracy / _REPORT_EVERY
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(vlm.trainable.values(), 1.0)
            optimizer.step()
            if (step + 1) % _REPORT_EVERY == 0:
                log.info(
                    "step %d of %d: loss %.3f, cells %.3f, right %.3f",
                    step + 1,
                    steps,
                    loss.item(),
                    cell_loss.item(),
                    right,
                )
                right = 0.0
        out.mkdir(parents=True, exist_ok=True)
        vlm.save(out)
    DIALECT.save(out)
    with torch.no_grad():
        return sum(tutor.answers(list(islice(stream, _BATCH)))[1] for _ in range(20)) / 20
