"""torch, CUDA, flash-attn and Ray."""

from importlib import metadata

from tapwise.training.doctor.findings import Findings, Result, attempt, size

_CUDA_FIX = "check that `nvidia-smi` works, and that CUDA_VISIBLE_DEVICES hides no GPU"


def check_libraries() -> Findings:
    return {
        "torch": attempt(_torch, "run `pip install --force-reinstall torch`"),
        "CUDA": attempt(_cuda, _CUDA_FIX),
        "flash-attn": _optional("flash-attn", "tapwise uses torch's own attention, and never flash-attn"),
        "Ray": _optional("ray", "only cluster.address and learner.processes need it"),
    }


def _torch() -> Result:
    import torch

    torch.ones(2, 2, requires_grad=True).square().sum().backward()
    return Result("ok", f"{torch.__version__}, {torch.get_num_threads()} CPU threads")


def _cuda() -> Result:
    import torch

    if not torch.version.cuda:
        return Result("fail", "this torch is built without CUDA", "with an NVIDIA GPU, install a CUDA build of torch")
    if not torch.cuda.is_available():
        return Result("fail", f"torch is built for CUDA {torch.version.cuda}, but sees no GPU", _CUDA_FIX)
    (torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")).cpu()  # a build may lack this GPU's kernels
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Result("ok", f"{torch.version.cuda}: " + ", ".join(f"{c.name} ({size(c.total_memory)})" for c in cards))


def _optional(package: str, remark: str) -> Result:
    """From the package's metadata, so that nothing of it is imported."""
    try:
        return Result("note", f"{metadata.version(package)} is installed; {remark}")
    except metadata.PackageNotFoundError:
        return Result("note", f"not installed; {remark}")
