"""Keeps Ray from contacting outside addresses, as it does by default. Imports no Ray."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

SWITCHES: Mapping[str, str | None] = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, and do not look for this machine's address via 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",  # for the report that they are off. Nothing can listen there
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": None,
    "TPU_DEVICE_PLUGIN_ADDR": None,
}


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables, or unset those that are None, and put them back afterwards."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
