"""How a folder stores a model. transformers renames, fuses, transposes or skips tensors as it loads them."""

from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from tapwise.models.stored import Stored, Weights


class Layout:
    def __init__(self, model: Any, stored: Weights) -> None:
        self._model, self.stored = model, stored
        conversions, state = get_model_conversion_mapping(model), model.state_dict()
        renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self.held: dict[str, str] = {}  # the model's name for each stored tensor that it loads
        self.direct: dict[str, str] = {}  # the stored name of each of the model's tensors that is loaded as it is
        for name in stored:
            held, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if held not in state:
                held, converter = name, None
            if held in state:
                self.held[name] = held
                if not converter:
                    self.direct[held] = name

    def arrange(self, tensors: Weights) -> Weights:
        """Some of the model's tensors, under the names and in the shapes that the folder has."""

        @lru_cache(1)
        def converted(module: str) -> dict[str, Tensor]:
            names = [name for name in tensors if _grandparent(name) == module and name not in self.direct]
            return revert_weight_conversion(self._model, {name: tensors[name].load() for name in names})

        def part(name: str) -> Tensor:
            tensor = converted(_grandparent(self.held[name]))[name]
            return tensor if tensor.shape == self.stored[name].shape else tensor.mT  # as Qwen3-VL's experts need

        return {
            name: tensors[held]
            if held in self.direct
            else Stored(self.stored[name].shape, tensors[held].dtype, partial(part, name))
            for name, held in sorted(self.held.items(), key=lambda pair: pair[1])
            if held in tensors
        }


def _grandparent(name: str) -> str:
    return name.rsplit(".", 2)[0]
