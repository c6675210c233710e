"""Everything that a user may call."""

import inspect

import interp
from interp import cli


def callables():
    """Each public function, class and method, by the name that a user writes."""
    named = {name: getattr(interp, name) for name in interp.__all__}
    named |= {f"patching.{name}": getattr(interp.patching, name) for name in interp.patching.__all__}
    for module in ("charts", "intervals"):
        for name, value in vars(named[module]).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == named[module].__name__:
                named[f"{module}.{name}"] = value
    named["cli.main"] = cli.main
    for name, value in named.items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value) and not issubclass(value, Exception | dict):
            yield name, value
            for method in sorted(set(vars(value)) - set(inspect.get_annotations(value))):
                if not method.startswith("_") and inspect.isroutine(getattr(value, method)):
                    yield f"{name}.{method}", getattr(value, method)


def parameters(function):
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]
