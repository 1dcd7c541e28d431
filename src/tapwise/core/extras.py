"""Optional dependencies, and the command that installs them."""

import importlib.util
import sys

from tapwise.core.errors import ConfigError

# As in pyproject.toml. They are named one by one, since no index has tapwise and the user may have no checkout.
EXTRAS = {
    "miniwob": {"miniwob": ">=1.1", "playwright": ">=1.50"},
    "quantize": {"bitsandbytes": ">=0.48"},
    "ray": {"ray": ">=2.61,<2.62"},
    "wandb": {"wandb": ">=0.32"},
}


def require(extra: str, use: str) -> None:
    """Refuse `use` unless the extra's packages are there. Nothing is imported."""
    if not all(importlib.util.find_spec(package) for package in EXTRAS[extra]):
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        packages = " ".join(f'"{package}{versions}"' for package, versions in EXTRAS[extra].items())
        raise ConfigError(
            f"{use} needs the optional extra {extra}. Run\n  {python} -m pip install {packages}\n"
            f'or, in a checkout of tapwise, pip install ".[{extra}]"'
        )
