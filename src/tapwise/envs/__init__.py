"""The Env protocol, its checker and the built-in environments."""

from tapwise.envs.base import Env
from tapwise.envs.checker import check_env

__all__ = ["Env", "check_env"]
