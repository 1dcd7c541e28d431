"""The files that make a model's folder self-contained: tokenizer, processor, chat template and settings."""

import logging
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoImageProcessor, AutoTokenizer

from tapwise.core import CheckpointError
from tapwise.core.records import read_record
from tapwise.models.files import read_json
from tapwise.models.folders import chat_template

log = logging.getLogger(__name__)

_VOCABULARY = ("tokenizer.json", "vocab.*", "*.model")
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_TEMPLATE = ("chat_template.*", "additional_chat_templates/*.jinja")
# The files that show that a folder has a group, and the rest of it. Two folders' groups are never mixed.
_GROUPS = (
    (_VOCABULARY, ("tokenizer*", "merges.txt", "added_tokens.json", "special_tokens_map.json", *_TEMPLATE)),
    (_PROCESSOR, ("*processor_config.json",)),
    (("tapwise.json",), ()),
)


def _matching(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def find_companions(folders: Sequence[Path], sees_images: bool) -> dict[str, Path]:
    """By name in the merged folder. Each group comes from the first folder that has it."""
    files: dict[str, Path] = {}
    for marks, rest in _GROUPS:
        if home := next((folder for folder in folders if _matching(folder, marks)), None):
            files |= _matching(home, (*marks, *rest))
        elif marks is _VOCABULARY or (marks is _PROCESSOR and sees_images):
            raise CheckpointError(f"{folders[0]} has no {marks[0]}; name the base model with --hf-model-path")
    for path in files.values():
        if path.suffix == ".json":
            read_record(path, CheckpointError) if path.name == "tapwise.json" else read_json(path)
    if not any("chat_template" in name for name in files) and not _has_inline_template(files):
        files |= next((found for folder in folders if (found := _matching(folder, _TEMPLATE))), {})
    return files


def _has_inline_template(files: dict[str, Path]) -> bool:
    return "tokenizer_config.json" in files and bool(read_json(files["tokenizer_config.json"]).get("chat_template"))


def check_companions(folder: Path, sees_images: bool, source: Path) -> None:
    try:
        template = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template or chat_template(folder)
        if sees_images:  # the whole processor of some families needs torchvision, for video
            AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(f"cannot load the tokenizer and processor of {source}: {error!s:.200}") from None
    if not template:
        log.warning("%s has no chat template, so a chat server will need to be given one", source)
