"""Describes the public API as JSON. `python tests/public_api.py` prints it."""

import inspect
import json
from importlib import import_module

import typer

from pjrtctx._cli.app import app


def public_names(modules):
    """Each public class, function and member, by its dotted name."""
    for module in map(import_module, modules):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (thing := getattr(module, name))
            for member in dir(thing) if inspect.isclass(thing) else ():
                owner = next(base for base in thing.__mro__ if member in vars(base))
                is_public = not member.startswith("_") or member == "__call__"
                if is_public and owner.__module__.startswith("pjrtctx"):
                    yield f"{module.__name__}.{name}.{member}", getattr(thing, member)


def parameters(thing):
    """Each parameter's name, kind and default. Users make only some of the classes."""
    is_made_by_users = getattr(thing, "__name__", "").endswith(
        ("Context", "Options", "Job", "Spec")
    )
    if not inspect.isfunction(thing) and not (inspect.isclass(thing) and is_made_by_users):
        return []
    listed = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, _default(p)] for p in listed]


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


def describe(modules=("pjrtctx", "pjrtctx.export")):
    commands = typer.main.get_command(app).commands
    return {
        "python": {name: parameters(thing) for name, thing in public_names(modules)},
        "commands": {
            name: sorted(
                flag for each in command.params for flag in each.opts + each.secondary_opts
            )
            for name, command in commands.items()
        },
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
