"""Writes the trained model as a plain Hugging Face folder."""

import shutil

import torch

from tapwise.core import TapwiseError
from tapwise.core.files import atomic
from tapwise.models.settings import ModelSettings
from tapwise.models.vlm import Vlm
from tapwise.training.prepare import first_prompts
from tapwise.training.stage import Context


def export(context: Context) -> None:
    """The folder appears only once it has been loaded again and scores a reply as the trained model does."""
    prompt, trained = first_prompts(context)[0], context.vlm

    @torch.no_grad()
    def score(vlm: Vlm) -> torch.Tensor:
        reply = vlm.encoder.encode_reply('Nothing is left to do\nterminate("success")')
        vlm.path.forget()
        return vlm.path([vlm.encoder.encode(prompt).extended(reply[:-1])], [reply], 1)[0].cpu()

    expected = score(trained)
    trained.weights.fold_adapter()
    with atomic(context.out / "model") as folder:
        context.save_model(folder)
        for weights in folder.glob("*.safetensors"):  # written readable by their owner alone
            shutil.copymode(folder / "config.json", weights)
        gap = (score(Vlm(ModelSettings(path=str(folder), device="cpu", fast_path=False))) - expected).abs().max().item()
        if not gap < 0.05:
            raise TapwiseError(f"the exported model's log-probabilities are {gap:.3g} away from the trained model's")
