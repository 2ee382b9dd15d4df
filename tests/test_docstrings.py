"""The public interface, as docs/api.md lists it: all of it is there, with its arguments and an example."""

import inspect
import pkgutil
import re

import pytest

import dicomprep as dp
from dicomprep.replay import env, sb3
from tests.common import ROOT

LISTED = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def test_the_reference_lists_every_public_class_and_function():
    public = {
        f"{module.__name__}.{name}"
        for module in (dp, env, sb3)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert public - set(LISTED) == set()


@pytest.mark.parametrize("name", [name for name in LISTED if name != "dicomprep.DicomprepError"])
def test_a_docstring_names_the_arguments_and_shows_an_example(name):
    thing = pkgutil.resolve_name(name)
    text = inspect.getdoc(thing)
    assert ">>> " in text
    if inspect.isfunction(thing) or "Args:" in text:  # users are given the other classes, and don't make them
        parameters = inspect.signature(thing).parameters.values()
        named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        assert [argument for argument in named if f" {argument}:" not in text.replace("*", "")] == []
