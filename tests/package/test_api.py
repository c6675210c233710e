"""Every public argument is explained, and the command's flags agree with `Settings`."""

from dataclasses import fields

import public
import pytest
import typer

import interp
from interp import cli
from interp.core.arguments import explained_arguments


@pytest.mark.parametrize(("name", "function"), list(public.callables()))
def test_every_public_argument_is_explained(name, function):
    assert set(explained_arguments(function)) == {parameter.name for parameter in public.parameters(function)}


def test_each_setting_is_a_flag_with_the_same_default_and_help():
    options = {option.name: option for option in typer.main.get_command(cli.app).commands["run"].params}
    for setting in fields(interp.Settings):
        if setting.name != "cache":
            assert options[setting.name].default == (None if setting.name == "template" else setting.default)
            assert options[setting.name].help == explained_arguments(interp.Settings)[setting.name]
