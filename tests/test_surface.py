"""What users' programs may rely on. Add to it; take nothing away."""

import dataclasses
import inspect

import pytest

from tapwise import Agent, core, data, envs, evaluation, training


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (training.train, "recipe out overrides"),
        (evaluation.evaluate, "policy out env episodes seed split temperature options"),
        (evaluation.sop, "jsonl_file policy output_dir image_root options settings"),
        (Agent, "url dialect model_name options"),
        (Agent.act, "self goal screenshot tree app"),
        (data.read_episodes, "path image_root check_images swipes skipped"),
        (envs.check_env, "env seeds"),
    ],
)
def test_functions_keep_their_parameters(function, parameters):
    names = parameters.split()
    assert list(inspect.signature(function).parameters)[: len(names)] == names


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Action", "name coordinate coordinate2 text button time status"),
        ("Observation", "goal screenshot tree app done"),
        ("Reply", "action thought text error"),
        ("Step", "observation reply boxes"),
        ("Episode", "goal steps reward stop task env error"),
        ("Task", "template seed"),
    ],
)
def test_types_keep_their_fields(name, fields):
    names = fields.split()
    assert name in core.__all__
    assert [field.name for field in dataclasses.fields(getattr(core, name))][: len(names)] == names
