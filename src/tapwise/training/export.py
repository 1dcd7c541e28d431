"""Writes the trained model as a plain Hugging Face folder, and checks it."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from tapwise.core import Screenshot, TapwiseError
from tapwise.core.files import atomic
from tapwise.core.types import Prompt
from tapwise.models.settings import ModelSettings
from tapwise.models.vlm import Vlm
from tapwise.training.prepare import first_prompts
from tapwise.training.stage import Context

log = logging.getLogger(__name__)

_SIDE = 448  # of the check's screenshot, so that a CPU can run a large model on it
_CHUNK = 1 << 22
_REPLY = 'Nothing is left to do\nterminate("success")'


def export(context: Context) -> None:
    """The folder appears only once it has passed the check."""
    with atomic(context.out / "model") as folder:
        context.vlm.weights.export(folder)
        context.vlm.save_companions(folder)
        context.record_model(folder)
        gap = check_export(context.vlm, folder, first_prompts(context)[0])
    log.info("the export's log-probabilities are on average %.2g from the trained model's", gap)
    if context.vlm.settings.quantize != "none":
        log.warning("the export has the unquantised base, so it is not quite the model that trained: evaluate it again")


@torch.no_grad()
def check_export(trained: Vlm, folder: Path, prompt: Prompt) -> float:
    """Load it again, and compare its tensors and its score of a reply. Returns the mean gap in log-probability."""
    served = Vlm(
        ModelSettings(path=str(folder), device="cpu", precision="bf16", fast_path=trained.settings.fast_path),
        trains=False,
    )
    loaded = served.model.state_dict()
    for name, exact in trained.weights.trained().items():
        if not _is_rounding(loaded[name], exact.load()):
            raise TapwiseError(f"{name} in the exported model is not the trained one")

    # 16 bits, in the weights or the arithmetic, add noise. A 4-bit model is a rough copy of the one that is exported.
    noisy = trained.bf16 or any(tensor.dtype.itemsize == 2 for tensor in loaded.values())
    limit = math.inf if trained.settings.quantize != "none" else 0.5 if noisy else 0.01
    _compute_in_fp32(served)
    prompt = tuple(replace(message, parts=tuple(map(_small, message.parts))) for message in prompt)
    if not (gap := (_score(served, prompt) - _score(trained, prompt)).abs().mean().item()) < limit:
        raise TapwiseError(f"the exported model's log-probabilities are {gap:.3g} away from the trained model's")
    return gap


def _is_rounding(loaded: Tensor, exact: Tensor) -> bool:
    pairs = zip(loaded.flatten().split(_CHUNK), exact.flatten().split(_CHUNK), strict=True)
    return all(torch.allclose(one.to(other), other, torch.finfo(one.dtype).eps, 1e-7) for one, other in pairs)


class _Upcast(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _compute_in_fp32(vlm: Vlm) -> None:
    """The decoder's weights stay mapped from their files, and each is upcast only while it is used."""
    vlm.bf16 = False
    for module in [*vlm.model.get_decoder().modules(), vlm.model.lm_head]:
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Upcast(), unsafe=True)
    for name, weight in vlm.model.named_parameters():
        if ".parametrizations." not in name:
            weight.data = weight.data.float()


def _small(part: str | Screenshot) -> str | Screenshot:
    if isinstance(part, str):
        return part
    (image := part.image()).thumbnail((_SIDE, _SIDE))
    return Screenshot(image)


def _score(vlm: Vlm, prompt: Prompt) -> Tensor:
    reply = vlm.encoder.encode_reply(_REPLY, prompt[-1].thinking)
    vlm.path.forget()
    return vlm.logprobs([vlm.encoder.encode(prompt).extended(reply[:-1])], [reply]).float().cpu()
