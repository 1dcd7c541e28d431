"""One dialect for each way of prompting a model."""

import inspect

from tapwise.core import ConfigError, plugins
from tapwise.dialects.base import Dialect, DialectSettings

__all__ = ["Dialect", "DialectSettings", "make_dialect"]

BUILT_IN = {
    "tapwise": "tapwise.dialects.native:NativeDialect",
}


def make_dialect(settings: DialectSettings) -> Dialect:
    """`settings.name` is a built-in name, in any letter case, or `module:Class`."""
    name = settings.name.lower() if settings.name.lower() in BUILT_IN else settings.name
    kind = plugins.load("dialect", name, BUILT_IN)
    if not (isinstance(kind, type) and issubclass(kind, Dialect)):
        raise ConfigError(f"the dialect {name} is not a subclass of tapwise.dialects.Dialect")
    if inspect.isabstract(kind):
        raise ConfigError(f"the dialect {name} does not define {', '.join(sorted(kind.__abstractmethods__))}")
    return kind(settings.model_copy(update={"name": name}))
