"""The simulated phone: apps, widgets, rendering and task suites."""
