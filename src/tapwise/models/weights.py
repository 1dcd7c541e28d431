"""Holds a model's weights: which are trained, in what dtype, and how they are saved and taken back."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from tapwise.models import folders
from tapwise.models.settings import ModelSettings


class ModelWeights:
    def __init__(
        self, folder: Path, settings: ModelSettings, device: torch.device, bf16: bool, seed: int, trains: bool
    ) -> None:
        self.folder, self._settings = folder, settings
        self.model, self.digest = folders.read(folder), folders.weights_digest(folder)
        self.adapted = self._choose_trainable(seed)
        self.model.to(device).eval()

    def _choose_trainable(self, seed: int) -> Any:
        """The vision tower is everything outside the decoder and the head, so its projector is frozen with it."""
        model, settings = self.model, self._settings
        trained = model.model if settings.train_vision else model.get_decoder()
        model.requires_grad_(False)
        if not settings.lora_rank:
            trained.requires_grad_(True)
            model.lm_head.requires_grad_(True)
            return None
        from peft import LoraConfig, get_peft_model

        linear = {module for module in trained.modules() if isinstance(module, nn.Linear)}
        targets = [name for name, module in model.named_modules() if module in linear]
        alpha = settings.lora_alpha or 2 * settings.lora_rank
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            adapted = get_peft_model(model, LoraConfig(r=settings.lora_rank, lora_alpha=alpha, target_modules=targets))
        adapted.active_peft_config.base_model_name_or_path = (
            str(self.folder) if Path(settings.path).exists() else settings.path
        )
        return adapted

    def save(self, folder: Path) -> None:
        """Exactly. Under LoRA the folder holds the adapter and names the base model."""
        with folders.writing(folder):
            if self.adapted:
                self.adapted.save_pretrained(folder, save_embedding_layers=False)
                (folder / folders.BASE_DIGEST).write_text(self.digest, encoding="utf-8")
            else:
                self.model.save_pretrained(folder)

    def restore(self, folder: Path) -> None:
        if self.adapted:
            folders.read_adapter(self.adapted, folder, self.digest)
        else:
            saved = folders.read(folder).state_dict()
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    parameter.detach().copy_(saved[name])

    def fold_adapter(self) -> None:
        if self.adapted:
            self.adapted.merge_and_unload()
            self.adapted = None
