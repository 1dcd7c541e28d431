"""Builds the pocket model: a tiny Qwen3-VL that can read the simulated phone's screens."""
