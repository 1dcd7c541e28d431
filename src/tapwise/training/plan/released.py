"""The published sizes of well-known models, so that a plan for one needs no network."""

from typing import Any

from transformers import CONFIG_MAPPING

_TEXT = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TOWER = ("depth", "hidden_size", "intermediate_size", "num_heads")
_SMALL, _LARGE, _WINDOWED = (24, 1024, 4096, 16), (27, 1152, 4304, 16), (32, 1280, 3420, 16)
# By hub id: the family, the decoder, the vocabulary, whether the head is tied, and the tower.
SIZES = {
    "Qwen/Qwen3-VL-2B-Instruct": ("qwen3_vl", (2048, 6144, 28, 16, 8), 151936, True, _SMALL),
    "Qwen/Qwen3-VL-4B-Instruct": ("qwen3_vl", (2560, 9728, 36, 32, 8), 151936, True, _SMALL),
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", (4096, 12288, 36, 32, 8), 151936, False, _LARGE),
    "Qwen/Qwen3.5-2B": ("qwen3_5", (2048, 6144, 24, 8, 2), 248320, True, _SMALL),
    "Qwen/Qwen3.5-4B": ("qwen3_5", (2560, 9216, 32, 16, 4), 248320, True, _SMALL),
    "Qwen/Qwen3.5-9B": ("qwen3_5", (4096, 12288, 32, 16, 4), 248320, False, _LARGE),
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2_5_vl", (2048, 11008, 36, 16, 2), 151936, True, _WINDOWED),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", (3584, 18944, 28, 28, 4), 152064, False, _WINDOWED),
    "zai-org/GLM-4.1V-9B-Base": ("glm4v", (4096, 13696, 40, 32, 2), 151552, False, (24, 1536, 13696, 12)),
}


def released_config(name: str) -> Any:
    """A transformers config with the shapes of a model of `SIZES`. Its special tokens are its family's defaults."""
    family, decoder, vocabulary, tied, tower = SIZES[name]
    text: dict[str, Any] = dict(zip(_TEXT, decoder, strict=True)) | {"vocab_size": vocabulary}
    vision: dict[str, Any] = dict(zip(_TOWER, tower, strict=True)) | {"out_hidden_size": decoder[0]}
    rope: dict[str, Any] = {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    if family == "qwen3_vl":
        rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text["head_dim"], vision["deepstack_visual_indexes"] = 128, [5, 11, 17] if tower == _SMALL else [8, 16, 24]
    elif family == "qwen3_5":
        rope = {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
        rope["partial_rotary_factor"] = 0.25
        text |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16 if "2B" in name else 32}
    elif family == "glm4v":
        rope = {"rope_theta": 1e4, "mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
    text |= {"rope_parameters": rope | {"rope_type": "default"}, "tie_word_embeddings": tied}
    return CONFIG_MAPPING[family](text_config=text, vision_config=vision, tie_word_embeddings=tied, dtype="bfloat16")
