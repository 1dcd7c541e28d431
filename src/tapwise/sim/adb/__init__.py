"""Simulated phones behind the adb host protocol."""

from tapwise.sim.adb.device import SimDevice
from tapwise.sim.adb.faults import Faults
from tapwise.sim.adb.server import AdbServer

__all__ = ["AdbServer", "Faults", "SimDevice"]
