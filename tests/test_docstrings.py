"""Every public name documents its arguments and its result, and its examples run."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest
import torch

import featstore as fs

PACKAGES = ("", ".datasets", ".monitor", ".graphbolt", ".interop.pyg")
WITH_EXAMPLES = (
    "Feature Feature.read Feature.update FeatureStore Graph ItemSet ItemSampler DataLoader "
    "Embedding open_dataset MemoryMonitor"
)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("featstore")


def public_objects():
    """By name, the public classes and functions, and the methods and properties of the classes."""
    found = {}
    for suffix in PACKAGES:
        try:
            package = importlib.import_module(f"featstore{suffix}")
        except ModuleNotFoundError:  # PyG is optional.
            continue
        for name in package.__all__:
            if not is_ours(thing := getattr(package, name)):
                continue
            found.setdefault(thing, f"{suffix}.{name}".lstrip("."))
            for owner in filter(is_ours, inspect.getmro(thing) if inspect.isclass(thing) else ()):
                for attribute, member in vars(owner).items():
                    member = getattr(member, "__func__", member)
                    is_code = inspect.isfunction(member) or isinstance(member, property)
                    if is_code and not attribute.startswith("_"):
                        found.setdefault(member, f"{found[thing]}.{attribute}")
    return {name: thing for thing, name in found.items()}


PUBLIC = public_objects()


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_results_are_documented(name):
    thing = PUBLIC[name]
    text = inspect.cleandoc(thing.__doc__ or "")
    assert text
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return
    signature = inspect.signature(thing)
    arguments = set(signature.parameters) - {"self", "cls"}
    assert not arguments - set(re.findall(r"^    \*{0,2}(\w+): ", text, re.MULTILINE))
    if inspect.isfunction(thing) and signature.return_annotation != "None":
        assert re.search(r"^(Returns:|Yields:|Return )", text, re.MULTILINE)


@pytest.mark.parametrize(
    "name", [n for n, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")]
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"fs": fs, "np": np, "torch": torch}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, given, name, None, None)
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed


@pytest.mark.parametrize("name", WITH_EXAMPLES.split())
def test_the_main_names_have_an_example(name):
    assert ">>>" in PUBLIC[name].__doc__
