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
from tapwise.core.settings import record_settings
from tapwise.models.settings import ModelSettings
from tapwise.models.shared import SharedPath
from tapwise.models.vlm import Vlm
from tapwise.training.pocket.blank import DIALECT, write_blank
from tapwise.training.pocket.lessons import Lesson, labels, lessons

log = logging.getLogger(__name__)

_BATCH, _LR, _REPORT_EVERY = 16, 1.5e-3, 100
_GUIDED_HEADS = ((0, 0, True), (0, 2, False), (2, 0, True))  # layer, head, and whether the word asks
_SLOW = [*range(4, 16), *range(20, 32)]  # a head's dimensions that rotary positions hardly turn


class _Tutor:
    def __init__(self, vlm: Vlm) -> None:
        assert isinstance(vlm.path, SharedPath)
        self._vlm, self._path = vlm, vlm.path
        self._ids = cache(lambda text: vlm.encoder.encode_reply(text)[:-1])

    def cell_loss(self, batch: list[Lesson], guide: bool) -> Tensor:
        """Pulls each image token towards the words for what it shows."""
        images = [image for lesson in batch for image in self._vlm.encoder.encode(lesson.prompt).images]
        features = torch.cat(self._path.tower.features(images))[:, 0]
        cells = [[token for word in cell for token in self._ids(word)] for lesson in batch for cell in lesson.cells]
        rows = [i for i, cell in enumerate(cells) for _ in cell]
        logprobs = self._vlm.model.lm_head(features).log_softmax(-1)
        loss = -logprobs[rows, [token for cell in cells for token in cell]].mean()
        return loss + self._guide_loss(features, cells) if guide else loss

    def _guide_loss(self, features: Tensor, cells: list[list[int]]) -> Tensor:
        """Teaches a few attention heads to pair a word with the image token that shows it.

        Left to the questions alone, finding a label in a list stays at chance for thousands of steps.
        """
        rows = [i for i, cell in enumerate(cells) if len(cell) > 1]
        labels = torch.tensor([cells[i][0] for i in rows])
        words, same = self._vlm.model.lm_head.weight[labels], labels[:, None] == torch.tensor([c[0] for c in cells])
        loss = torch.zeros(())
        for depth, head, from_words in _GUIDED_HEADS:
            layer = self._vlm.model.get_decoder().layers[depth]
            attention, word, cell = layer.self_attn, layer.input_layernorm(words), layer.input_layernorm(features)
            queries = attention.q_norm(attention.q_proj(word if from_words else cell).unflatten(1, (-1, 32))[:, head])
            keys = attention.k_norm(attention.k_proj(cell if from_words else word).unflatten(1, (-1, 32))[:, head // 2])
            scores = queries[:, _SLOW] @ keys[:, _SLOW].T * attention.scaling
            scores = scores if from_words else scores.T
            loss = loss + (scores.logsumexp(1) - scores.masked_fill(~same, -1e4).logsumexp(1)).mean()
        return loss / len(_GUIDED_HEADS)

    def answers(self, batch: list[Lesson]) -> tuple[Tensor, float]:
        """The loss on the questions, and the share whose whole answer is more likely than not."""
        sequences, targets = [], []
        for lesson in batch:
            prompt = self._vlm.encoder.encode(lesson.prompt)
            for given, answer in lesson.questions:
                targets.append(self._ids(answer) + ((self._vlm.encoder.end_id,) if "(" in given + answer else ()))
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
            loss = cell_loss = tutor.cell_loss(batch, guide=step < steps // 2)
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
    record_settings(out, dialect=DIALECT.model_dump())
    with torch.no_grad():
        return sum(tutor.answers(list(islice(stream, _BATCH)))[1] for _ in range(20)) / 20
