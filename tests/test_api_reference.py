"""The API reference covers every public name, and each docstring covers the parameters and the errors."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import fastdenoise
from fastdenoise import functional, raw

PAGES = sorted((Path(__file__).parents[1] / "docs" / "api").glob("*.rst"))
PUBLIC = {name: getattr(module, name) for module in (fastdenoise, functional, raw) for name in module.__all__}
CALLABLES = {
    name: value
    for name, value in PUBLIC.items()
    if callable(value) and not (inspect.isclass(value) and issubclass(value, (tuple, Exception)))
}


def get_documentation(value):
    """The docstring, with those of the public names whose arguments it refers to."""
    text = value.__doc__
    names = re.findall(r"(?:those|arguments and errors|state dict) of\s+`(?:functional\.)?(\w+)`", text)
    return "\n".join([text, *(get_documentation(PUBLIC[name]) for name in names if name in PUBLIC)])


def test_every_public_name_has_an_entry():
    documented = []
    for page in PAGES:
        for directive, name in re.findall(r"^\.\. (currentmodule|auto\w+):: (\w[\w.]*)$", page.read_text(), re.M):
            if directive == "currentmodule":
                module = importlib.import_module(name)
            else:
                documented.append(getattr(module, name, None))
    assert [name for name, value in PUBLIC.items() if callable(value) and value not in documented] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_the_parameters_and_errors_are_documented(name):
    text, parameters = get_documentation(CALLABLES[name]), inspect.signature(CALLABLES[name]).parameters.values()
    documented = {word for names in re.findall(r"^\s*([\w, ]+):", text, re.M) for word in names.split(", ")}
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    assert {parameter.name for parameter in parameters if parameter.kind not in variadic} | {"Raises"} <= documented
