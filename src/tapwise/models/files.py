"""The JSON files of a model's folder. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from tapwise.core import CheckpointError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """Some GLM-4.1V folders have their decoder's keys at the top level, where transformers no longer looks."""
    values = read_json(folder / "config.json")
    if values.get("model_type") in ("glm4v", "glm4v_moe") and not values.get("text_config"):
        outer = ("model_type", "architectures", "vision_config", "text_config")
        values["text_config"] = {key: value for key, value in values.items() if key not in outer}
        values["text_config"]["model_type"] = f"{values['model_type']}_text"
    return values


def change_config(values: dict[str, Any], key: str, value: Any, add: bool = True) -> None:
    """Wherever the config or one of its parts has the key."""
    for table in (values, *values.values()):
        if isinstance(table, dict) and (key in table or (add and table is values)):
            table[key] = value


def weight_files(folder: Path) -> tuple[Path, ...]:
    """The safetensors files that a Hugging Face or PEFT folder should have."""
    single = tuple(folder.glob("model.safetensors"))
    if (index := folder / "model.safetensors.index.json").is_file():
        if not isinstance(names := read_json(index).get("weight_map"), dict):
            raise CheckpointError(f"{index} has no weight_map")
        files = tuple(folder / name for name in sorted(set(map(str, names.values()))))
        return files if set(single) <= set(files) else single  # as transformers chooses
    return (folder / ADAPTER_WEIGHTS,) if (folder / ADAPTER_CONFIG).is_file() else single
