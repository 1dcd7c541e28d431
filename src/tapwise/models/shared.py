"""The fast path: each distinct screenshot is encoded once and each distinct prefix is computed once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapwise.core import Screenshot
from tapwise.models import attention, flex, tree
from tapwise.models.attention import Blocks, KeyValueStore, pad
from tapwise.models.cache import SizedCache
from tapwise.models.decoding import step_blocks
from tapwise.models.encoder import Encoded, Encoder
from tapwise.models.images import TILED
from tapwise.models.sampler import Sampler, token_logprobs
from tapwise.models.tree import Tree

_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "glm4v", *TILED)
_FEATURE_BYTES = 512 << 20
_HEAD_LOGITS = 32 << 20  # held at once
_TOWER_BYTES = 32 << 20  # of pixels in one call of the vision tower
# From so many bytes of pixels, on the CPU and on a GPU, an image keeps the tower busy alone.
_ALONE_BYTES = {"cpu": 768 << 10, "cuda": 8 << 20}


def obstacle(config: Any) -> str | None:
    """Why a model cannot take the fast path, if it cannot."""
    if config.model_type not in _FAMILIES:
        return f"prefix sharing is not implemented for {config.model_type}"
    if others := set(getattr(config.text_config, "layer_types", None) or ()) - {"full_attention"}:
        return f"a tree mask cannot express its {', '.join(sorted(others))} layers"
    return None


class _PatchProjection(nn.Conv3d):
    """A convolution whose kernel covers its whole input, run as the much faster matrix product that it equals."""

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class _Features(NamedTuple):
    values: Tensor
    alone: bool  # the image is never batched, so every run computes the same bits for it


class SharedPath(nn.Module):
    def __init__(self, model: Any, encoder: Encoder, frozen_vision: bool, flex_attention: bool = True) -> None:
        super().__init__()
        self._flex = flex_attention
        self.model, self._encoder, self._frozen = model, encoder, frozen_vision
        self._features: SizedCache[_Features] = SizedCache(_FEATURE_BYTES)
        model.set_attn_implementation({"text_config": attention.NAME})
        for name, module in model.named_modules():
            if name.endswith("patch_embed.proj") and isinstance(module, nn.Conv3d):
                module.__class__ = _PatchProjection

    split = staticmethod(tree.split)

    def forget(self) -> None:
        self._features.clear()

    def forget_batched(self) -> None:
        self._features.keep(lambda features: features.alone)

    def forward(
        self, sequences: Sequence[Encoded], targets: Sequence[Sequence[int]], temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `targets`, end to end, and each prompt's last hidden state.

        A sequence is a prompt and its targets but the last.
        """
        packed = Tree.of(sequences)
        hidden = self._run_tree(packed, None)
        nodes = [path[-len(tokens) :] for path, tokens in zip(packed.paths, targets, strict=True)]
        distinct, rows = np.unique(np.concatenate(nodes), return_inverse=True)
        logprobs = self._head(
            hidden.index_select(0, self._tensor(distinct)), rows, np.concatenate(targets), temperature
        )
        return logprobs, hidden.index_select(0, self._tensor(np.array([own[0] for own in nodes])))

    def _head(self, hidden: Tensor, rows: np.ndarray, tokens: np.ndarray, temperature: float) -> Tensor:
        def score(states: Tensor, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
            return token_logprobs(self.model.lm_head(states), self._tensor(rows), self._tensor(tokens), temperature)

        size = max(1, _HEAD_LOGITS // self.model.lm_head.out_features)
        if len(hidden) <= size:
            return score(hidden, rows, tokens)
        # One prompt can carry thousands of reply tokens. Their logits are made in chunks, and again for the gradient.
        chunks = [np.flatnonzero(rows // size == i) for i in range(-(-len(hidden) // size))]
        scores = [
            checkpoint(score, states, rows[chunk] % size, tokens[chunk], use_reentrant=False)
            for states, chunk in zip(hidden.split(size), chunks, strict=True)
        ]
        return torch.cat(scores).index_select(0, self._tensor(np.concatenate(chunks).argsort()))

    def sample(self, prompts: Sequence[Encoded], sampler: Sampler) -> None:
        """Finished rows drop out, and rows that have sampled the same tokens stay one row."""
        packed, store = Tree.of(prompts), KeyValueStore()
        hidden, count = self._run_tree(packed, store), len(packed.keys)
        leaves, first, branch = np.unique([path[-1] for path in packed.paths], return_index=True, return_inverse=True)
        paths, real = pad([packed.paths[i] for i in first])
        positions = np.array([prompts[i].next_position for i in first])
        hidden, rows = hidden[self._tensor(leaves)], np.arange(len(prompts))
        while True:
            tokens, going = sampler.choose(self.model.lm_head(hidden), branch, rows)
            if not going.any():
                return
            rows = rows[going]
            pairs, branch = np.unique(branch[going] << 32 | tokens[going], return_inverse=True)
            parents, tokens = pairs >> 32, pairs & 0xFFFFFFFF
            paths = np.column_stack([paths[parents], np.arange(count, count + len(pairs))])
            real = np.column_stack([real[parents], np.ones(len(pairs), bool)])
            positions, count = positions[parents], count + len(pairs)
            keys, mask = step_blocks(paths, real)
            blocks = Blocks(self._tensor(keys), self._tensor(mask), store)
            embeds = self.model.get_input_embeddings()(self._tensor(tokens))
            hidden = self._decode(embeds, np.tile(positions, (3, 1)), blocks)
            positions = positions + 1

    def image_features(self, images: Sequence[Screenshot]) -> list[Tensor]:
        """[tokens, levels, width] for each image. Levels after the first are Qwen3-VL's deep-stack features."""
        found = {image: known.values for image in images if (known := self._features.get(image.digest))}

        def run(batch: list[Screenshot], alone: bool) -> None:
            for image, features in zip(batch, self._run_tower(batch), strict=True):
                found[image] = features
                if self._frozen:
                    self._features.put(image.digest, _Features(features.clone(), alone), features.nbytes)

        batches: list[list[Screenshot]] = []
        used = _TOWER_BYTES
        for image in [image for image in dict.fromkeys(images) if image not in found]:
            size = self._encoder.images.tensors(image)["pixel_values"].nbytes
            if size >= _ALONE_BYTES[self.model.device.type]:
                run([image], alone=True)
                continue
            if used >= _TOWER_BYTES:
                batches, used = [*batches, []], 0
            batches[-1].append(image)
            used += size
        for batch in batches:
            run(batch, alone=False)
        return [found[image] for image in images]

    def _run_tower(self, images: list[Screenshot]) -> Sequence[Tensor]:
        reader = self._encoder.images
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen):
            output = self.model.model.get_image_features(**reader.batch(images, self.model.device), return_dict=True)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            stacked = torch.stack([torch.cat(list(level)) for level in levels], 1)
        return stacked.split([reader.layout(image).ids.count(reader.token_id) for image in images])

    def _run_tree(self, packed: Tree, store: KeyValueStore | None) -> Tensor:
        embeds = self.model.get_input_embeddings()(self._tensor(self._encoder.ids(packed.keys)))
        extra = {}
        if packed.images:
            features = self.image_features(packed.images)
            starts = np.cumsum([0, *map(len, features)])
            visual = torch.cat(features).index_select(0, self._tensor(starts[packed.image_of] + packed.offset_in))
            first, *deep = visual.to(embeds.dtype).unbind(1)
            embeds = embeds.index_copy(0, self._tensor(np.flatnonzero(packed.keys < 0)), first)
            if deep:
                extra = {"visual_pos_masks": self._tensor(packed.keys < 0)[None], "deepstack_visual_embeds": deep}
        device = self.model.device
        sparse = self._flex and not store and flex.usable(device, self.model.config.text_config)
        blocks = flex.SparseBlocks.of(packed.ends, device) if sparse else Blocks.of(packed, device, store)
        return self._decode(embeds, packed.positions, blocks, **extra)

    def _decode(
        self, embeds: Tensor, positions: np.ndarray, blocks: Blocks | flex.SparseBlocks, **extra: Any
    ) -> Tensor:
        position_ids = self._tensor(positions)
        output = self.model.get_decoder()(
            inputs_embeds=embeds[None],
            position_ids=position_ids[:, None] if self._encoder.images.has_grid else position_ids[:1],
            attention_mask=blocks.mask,  # a ready 4-D mask stops the model from building a square one
            use_cache=False,
            blocks=blocks,
            **extra,
        )
        return output.last_hidden_state[0]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)
