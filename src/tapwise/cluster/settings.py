"""Which Ray cluster to use. Imports no Ray."""

from tapwise.core.settings import Settings


class ClusterSettings(Settings):
    address: str | None = None  # `local`, `auto` or `host:port`. With one, the devices run as Ray actors
