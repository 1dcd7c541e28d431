"""Reads the TOML files that users write."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tapwise.core.errors import ConfigError

MAX_BYTES = 1 << 20


def read_toml(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The table, and the line of each dotted key that is plainly written: tomllib does not say."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than a {kind} may be ({MAX_BYTES:,} bytes)")
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig")), dict(_key_lines(text))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _key_lines(text: str) -> Iterator[tuple[str, int]]:
    prefix, items = "", Counter[str]()
    for number, line in enumerate(re.sub("[\"']", "", text).split("\n"), 1):
        if header := re.match(r"\s*\[(\[?)([\w. -]+)\]+\s*(#|$)", line):
            name = header[2].strip()
            prefix = f"{name}.{items[name]}." if header[1] else f"{name}."
            yield from [] if items[name] else [(name, number)]
            yield prefix[:-1], number
            items[name] += 1
        elif key := re.match(r"\s*([\w.-]+)\s*=", line):
            yield prefix + key[1], number
