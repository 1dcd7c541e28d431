"""What samples the model's replies during training. Imports no torch."""

from typing import Literal

from tapwise.core.settings import Settings


class RolloutSettings(Settings):
    engine: Literal["local", "vllm", "sglang"] = "local"
    share_gpus: bool = False  # the servers sleep while the learner works, and it leaves the GPUs while they do
