"""Tells whether an option that is stored masked has changed, since it may move a score as any other does."""

import hashlib
import json
import re
from collections.abc import Mapping
from secrets import token_hex
from typing import Any

from tapwise.core.redaction import redact
from tapwise.envs.settings import PLACEMENT

# A server's credentials, which may change: an API key, and a URL's user and password.
_API_KEY, _LOGIN = re.compile(r"api[-_]?keys?$", re.IGNORECASE), re.compile(r'(?<=://)[^\s/"]+@')


def _seal(value: Any, like: str | None) -> str:
    salt, text = like.partition(":")[0] if like else token_hex(16), _LOGIN.sub("", json.dumps(value, sort_keys=True))
    return f"{salt}:{hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()}"


def seals(env: Mapping[str, Any], earlier: Mapping[str, str]) -> dict[str, str]:
    """A salted, slow hash of each masked option in an `[env]` table by dotted keys. `earlier` ones lend their salts."""
    options = {key: value for key, value in env.items() if key.startswith("options.") and key not in PLACEMENT}
    return {
        key: _seal(options[key], earlier.get(key))
        for key, masked in redact(options).items()
        if masked != options[key] and not _API_KEY.search(key)
    }


def broken(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A refusal's line for each option that has changed."""
    return [f"  env.{key}: its masked value differs" for key, seal in earlier.items() if now.get(key) != seal]
