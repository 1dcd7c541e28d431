"""Whatever chooses actions: a local model or a script."""

from tapwise.dialects import DialectSettings, make_dialect
from tapwise.models.settings import ModelSettings
from tapwise.policies.base import Policy
from tapwise.policies.scripted import SCRIPTS, ScriptedPolicy


def load_policy(name: str, temperature: float = 0, device: str = "auto") -> Policy:
    """`expert`, `random`, `noop`, or a model: `pocket`, a folder or a hub id, with the settings it was trained with."""
    if name in SCRIPTS:
        return ScriptedPolicy(name)
    from tapwise.models.folders import find
    from tapwise.models.vlm import Vlm
    from tapwise.policies.local import LocalPolicy

    folder = find(name)
    vlm = Vlm(ModelSettings.recorded(folder, "model").model_copy(update={"path": name, "device": device}))
    return LocalPolicy(vlm, make_dialect(DialectSettings.recorded(folder, "dialect")), temperature)
