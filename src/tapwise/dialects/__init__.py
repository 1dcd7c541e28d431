"""One dialect for each way of prompting a model."""

from tapwise.core import ConfigError
from tapwise.core.settings import suggest
from tapwise.dialects.base import Dialect, DialectSettings
from tapwise.dialects.native import NativeDialect

_DIALECTS = {"tapwise": NativeDialect}


def make_dialect(settings: DialectSettings) -> Dialect:
    if settings.name not in _DIALECTS:
        raise ConfigError(f"unknown dialect {settings.name!r}, {suggest(settings.name, _DIALECTS)}")
    return _DIALECTS[settings.name](settings)
