"""The `checkpoint` commands. They take the flags of UI-S1's merger, with hyphens or underscores."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from tapwise.core import ConfigError

checkpoint = typer.Typer(
    help="Merge, test and upload checkpoints. Flags may be spelled with hyphens or underscores.",
    no_args_is_help=True,
    context_settings={"token_normalize_func": lambda word: word.replace("_", "-")},
)

_SHOWN = 20

LocalDir = Annotated[Path, Option(help="The checkpoint, its global_step_N parent, or a whole experiment or run.")]
Backend = Annotated[str | None, Option(help="fsdp, megatron or tapwise. Detected if left out.")]
BaseModel = Annotated[
    str | None, Option(help="The base model's folder or hub id, for weights and files that the checkpoint lacks.")
]
LoraAlpha = Annotated[float | None, Option(help="The adapter's alpha, if the checkpoint does not record it.")]


def _switch(name: str, text: str, hidden: bool = False) -> Any:
    return Option(f"--{name}", help=text, hidden=hidden)


Tie = Annotated[bool, _switch("tie-word-embedding", "Tie the head to the embedding, whatever the config says.")]
Value = Annotated[bool, _switch("is-value-model", "The checkpoint is a critic, with one output.")]
Private = Annotated[bool, _switch("private", "Upload only to a private repository.")]
OnCpu = Annotated[bool, _switch("use-cpu-initialization", "verl's flag; always so here.", hidden=True)]


@checkpoint.command()
def merge(
    local_dir: LocalDir,
    target_dir: Annotated[Path, Option(help="A new or empty folder for the model.")],
    backend: Backend = None,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. By default the base's, or as stored.")
    ] = None,
    hf_model_path: BaseModel = None,
    lora_alpha: LoraAlpha = None,
    keep_adapter: Annotated[bool, _switch("keep-adapter", "Write LoRA to lora_adapter/, not into the model.")] = False,
    tie_word_embedding: Tie = False,
    is_value_model: Value = False,
    hf_upload_path: Annotated[str | None, Option(help="A hub repository to upload the result to.")] = None,
    private: Private = False,
    use_cpu_initialization: OnCpu = False,
) -> None:
    """Write a checkpoint as a self-contained Hugging Face folder."""
    from tapwise.interop.checkpoints.upload import check_upload

    if hf_upload_path:
        check_upload(hf_upload_path)
    elif private:
        raise ConfigError("--private needs --hf-upload-path")

    from tapwise.interop.checkpoints.merge import merge_checkpoint
    from tapwise.interop.checkpoints.reading import Source

    source = Source(local_dir, backend, hf_model_path, lora_alpha, tie_word_embedding, is_value_model)
    merged = merge_checkpoint(source, target_dir, dtype, keep_adapter)
    lora = f", LoRA {'kept apart' if keep_adapter else 'folded in'} with alpha {merged.lora_alpha}"
    print(
        f"merged {merged.source} into {merged.folder}: "
        f"{merged.tensors} tensors, {merged.dtype}{lora if merged.lora_alpha else ''}"
    )
    if hf_upload_path:
        upload(merged.folder, hf_upload_path, private)


@checkpoint.command()
def test(
    local_dir: LocalDir,
    test_hf_dir: Annotated[Path, Option(help="The reference model's folder.")],
    backend: Backend = None,
    hf_model_path: BaseModel = None,
    lora_alpha: LoraAlpha = None,
    tie_word_embedding: Tie = False,
    is_value_model: Value = False,
    atol: Annotated[float, Option(min=0, help="The absolute tolerance for tensors.")] = 1e-6,
    rtol: Annotated[float, Option(min=0, help="The relative tolerance for tensors.")] = 1e-6,
    logit_atol: Annotated[float, Option(min=0, help="The absolute tolerance for logits.")] = 1e-3,
    use_cpu_initialization: OnCpu = False,
) -> None:
    """Compare a checkpoint's tensors and logits with a reference. Exits 1 if they differ."""
    from tapwise.interop.checkpoints.compare import compare_checkpoint
    from tapwise.interop.checkpoints.reading import Source

    source = Source(local_dir, backend, hf_model_path, lora_alpha, tie_word_embedding, is_value_model)
    result = compare_checkpoint(source, test_hf_dir, atol, rtol, logit_atol)
    for line in result.differences[:_SHOWN]:
        print(line)
    verdict = f"different in {len(result.differences)} places" if result.differences else "same"
    logits = "logits not compared" if result.logit_gap is None else f"largest logit gap {result.logit_gap:.3g}"
    print(f"{verdict}: {result.tensors} tensors as {result.dtype}, largest gap {result.tensor_gap:.3g}, {logits}")
    if result.differences:
        raise typer.Exit(1)


@checkpoint.command()
def upload(
    local_dir: Annotated[Path, Option("--local-dir", "--target-dir", help="A merged model, or a finished run.")],
    hf_upload_path: Annotated[str, Option("--hf-upload-path", "--repo-id", help="The repository, as owner/name.")],
    private: Private = False,
) -> None:
    """Upload a merged model to the hub. HF_TOKEN holds the token, and HF_ENDPOINT may name another hub."""
    from tapwise.interop.checkpoints.upload import upload_model

    print(f"uploaded to {upload_model(local_dir, hf_upload_path, private)}")
