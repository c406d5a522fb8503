"""Programs written against any release must keep working.

A line of public_interface.txt may gain optional parameters at its end, and may never go.
Run this file to print the current lines.
"""

import argparse
import dataclasses
import inspect
from pathlib import Path

import schedlib
from schedlib.cli import command_parser
from schedlib.pipeline.report import Row
from schedlib.profiling.rows import ProfileRow
from schedlib.rules.families import FAMILIES, family_knobs


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield f"{name}: {value.__base__.__name__}"
    elif callable(value):
        yield name + signature(value)
        fields = dataclasses.is_dataclass(value) and value.__dataclass_fields__
        for member, inner in vars(value).items() if inspect.isclass(value) else []:
            if not member.startswith("_") and member not in (fields or ()):
                yield from describe(f"{name}.{member}", inner)
    else:
        yield name


def commands():
    (choice,) = (a for a in command_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in choice.choices.items():
        for action in parser._actions[1:]:
            spelling = "|".join(action.option_strings) or action.dest
            yield f"$ schedlib {name} {spelling}" + (
                "" if action.required else f"={action.default}"
            )


def knobs():
    for kind, target in {"cpu": "pi4", "gpu": "cuda -arch=sm_80"}.items():
        for family in FAMILIES:
            names = family_knobs(schedlib.resolve_target(target), family)
            yield f"{kind} {family} knobs: {' '.join(sorted(names))}"


def interface():
    rows = [*describe("Row", Row), *describe("ProfileRow", ProfileRow)]
    return [*describe("schedlib", schedlib), *rows, *commands(), *knobs()]


def test_every_public_name_and_signature_is_kept():
    assert interface() == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
