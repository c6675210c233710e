"""The command line's flags for `Settings`, made from that class's fields and docstring."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from interp.core.arguments import explained_arguments
from interp.studies.settings import Settings

SETTINGS = {setting.name: setting for setting in fields(Settings) if setting.compare}
"""The settings that bear on a result, by name."""

Command = Callable[..., None]


def with_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command a flag for each of these settings. It receives them as `**flags`."""

    def decorate(command: Any) -> Command:
        own = [one for one in inspect.signature(command).parameters.values() if one.kind is not one.VAR_KEYWORD]
        parameters = [*own, *(_parameter(SETTINGS[name]) for name in names)]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    """A setting's flag. Any value but a number or a switch is passed on as text, for `Settings` to read."""
    flag = setting.name.replace("_", "-")
    kind = setting.type if setting.type in (int, int | None, bool, bool | None) else str | None
    option = typer.Option(
        f"--{flag}/--no-{flag}" if kind == bool | None else f"--{flag}",
        help=explained_arguments(Settings).get(setting.name),
        metavar="|".join(get_args(setting.type)) if get_origin(setting.type) is Literal else None,
    )
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    default = None if setting.name == "template" else setting.default  # so that `Settings` sees whether it was given
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
