"""What was released keeps working, and every public argument is explained."""

import json
from dataclasses import fields

import public
import pytest
import typer
from paths import DATA

import interp
from interp import cli
from interp.core.docstrings import explained_arguments
from interp.studies.catalogue import STUDIES

RELEASED = json.loads((DATA / "api-0.1.0.json").read_text())
"""Recorded from that release. Never write it again: add a file for a later one."""

NEW_DEFAULTS = {("patching.interchange", "directions")}
"""Each has its upgrade step in CHANGELOG.md."""


def commands():
    return typer.main.get_command(cli.app).commands


def test_released_names_and_studies_remain():
    assert set(RELEASED["names"]) <= set(interp.__all__) and set(RELEASED["studies"]) <= set(STUDIES)


def test_released_calls_still_bind_with_their_defaults():
    today = dict(public.callables())
    for name, released in RELEASED["arguments"].items():
        now = {
            parameter.name: public.described(parameter).split(" ", 2) for parameter in public.parameters(today[name])
        }
        for i, (argument, kind, default) in enumerate(text.split(" ", 2) for text in released):
            assert now[argument][1] == kind, (name, argument)
            assert default in ("required", now[argument][2]) or (name, argument) in NEW_DEFAULTS, (name, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(argument) == i, (name, argument)
        added = set(now) - {text.split()[0] for text in released}
        assert not [argument for argument in added if now[argument][2] == "required"], name


def test_released_flags_remain_with_their_defaults():
    for name, released in RELEASED["flags"].items():
        flags = {
            flag: str(option.default)
            for option in commands()[name].params
            for flag in option.opts + option.secondary_opts
        }
        assert released.items() <= flags.items()


@pytest.mark.parametrize(("name", "function"), list(public.callables()))
def test_every_public_argument_is_explained(name, function):
    assert set(explained_arguments(function)) == {parameter.name for parameter in public.parameters(function)}


def test_each_setting_is_a_flag_with_the_same_default_and_help():
    options = {option.name: option for option in commands()["run"].params}
    for setting in fields(interp.Settings):
        if setting.name != "cache":
            assert options[setting.name].default == setting.default
            assert options[setting.name].help == explained_arguments(interp.Settings)[setting.name]
