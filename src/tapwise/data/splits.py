"""AndroidControl's split files: lists of episode ids, by name."""

import re
from pathlib import Path

from tapwise.core import DataError
from tapwise.data.lines import parse

MAX_BYTES = 64 << 20


def read_splits(path: Path) -> dict[str, set[int]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"a splits file may hold {MAX_BYTES:,} bytes")
        table = parse(path.read_bytes())
        if not (isinstance(table, dict) and table):
            raise ValueError('a splits file is an object such as {"train": [0, 20], "test": [40]}')
        for name, ids in table.items():
            if not re.fullmatch(r"\w[\w.-]{0,99}", name):
                raise ValueError(f"the split {name!r:.60} cannot name a file")
            if not (isinstance(ids, list) and all(re.fullmatch(r"-?[0-9]{1,15}(\.0)?", str(one)) for one in ids)):
                raise ValueError(f"the split {name!r} must be a list of episode ids, not {ids!r:.60}")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None
    return {name: {int(float(one)) for one in table[name]} for name in sorted(table)}
