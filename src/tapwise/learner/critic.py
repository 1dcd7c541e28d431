"""PPO's value head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tapwise.core.types import Prompt
from tapwise.models.vlm import Vlm


class Critic(nn.Module):
    """Reads a prompt's value from the policy's own last hidden state, so it needs no second model.

    It starts at zero, and so sends no gradient into the policy's layers until it has begun to learn.
    """

    def __init__(self, vlm: Vlm, lr: float, weight: float) -> None:
        super().__init__()
        self._vlm, self.lr, self.loss_weight = vlm, lr, weight
        self.weight = nn.Parameter(torch.zeros(vlm.model.lm_head.in_features, device=vlm.device))
        self.bias = nn.Parameter(torch.zeros((), device=vlm.device))

    def forward(self, states: Tensor) -> Tensor:
        """States have unit length, so that one learning rate suits models of any width and scale."""
        return nn.functional.normalize(states.float(), dim=-1) @ self.weight + self.bias

    @torch.no_grad()
    def values(self, prompts: Sequence[Prompt]) -> dict[Prompt, float]:
        vlm, distinct, values = self._vlm, list(dict.fromkeys(prompts)), dict[Prompt, float]()
        sequences = [vlm.encoder.encode(prompt) for prompt in distinct]
        for rows in vlm.path.split(sequences, vlm.settings.micro_batch):
            _, states = vlm.score([sequences[i] for i in rows], [[vlm.encoder.end_id]] * len(rows))
            values.update(zip((distinct[i] for i in rows), self(states).tolist(), strict=True))
        return values
