import importlib.util
import os
import warnings

import pytest
import torch

from tests.support.processes import run_python

CUDA, HIP, GENERAL = (f"PYTORCH_{name}ALLOC_CONF" for name in ("CUDA_", "HIP_", ""))
UNSET = dict.fromkeys((CUDA, HIP, GENERAL))
ON, OFF = "expandable_segments:True", "expandable_segments:False"
OTHERS = "max_split_size_mb:128, roundup_power2_divisions:[256:1,512:2,>:4]"


class Torch:
    """Torch's allocator settings: read once from one variable, then replaced whole by a setter."""

    def __init__(self, monkeypatch, is_old):
        self._monkeypatch = monkeypatch
        self._variables = [CUDA] if is_old else [CUDA, HIP, GENERAL]
        for name in UNSET:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda.memory, "_set_allocator_settings", self.set)
        for verb, function in [("set", self.set), ("get", lambda: self.settings)]:
            name = f"_accelerator_{verb}AllocatorSettings"
            monkeypatch.setattr(torch._C, name, function, raising=False)
            if is_old:
                monkeypatch.delattr(torch._C, name)
        spec = importlib.util.find_spec("featstore.runtime.allocator")
        spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
        self._enable = fresh.enable_expandable_segments

    def start(self, variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)
        self.settings = next((variables[name] for name in self._variables if name in variables), "")

    def set(self, settings):
        self.settings = settings

    @property
    def options(self):
        return "".join(self.settings.split()).split(",")

    def enable(self):
        """The answer, which must be the truth each time, and the warnings."""
        environment = dict(os.environ)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert self._enable() == self._enable() == (ON in self.options)
        assert os.environ == environment
        return ON in self.options, [str(warning.message) for warning in caught]


@pytest.fixture(params=["torch 2.3", "torch 2.13"])
def model(request, monkeypatch):
    return Torch(monkeypatch, is_old=request.param == "torch 2.3")


@pytest.mark.parametrize("variables", [{}, {CUDA: ""}, {CUDA: "backend:native,"}], ids=str)
def test_on_by_default_with_one_warning(model, variables):
    model.start(variables)
    is_on, (warning,) = model.enable()
    assert is_on
    assert f"{OFF} in {CUDA}" in warning
    assert "" not in model.options


@pytest.mark.parametrize("variable", UNSET)
@pytest.mark.parametrize("choice", [ON, OFF, f"{OTHERS}, expandable_segments : False"])
def test_the_users_choice_wins_in_silence(model, variable, choice):
    model.start({CUDA: "max_split_size_mb:64"} | {variable: choice})
    assert model.enable() == (choice == ON, [])


def test_a_choice_in_the_newer_variable_alone_takes_effect(model):
    model.start({GENERAL: ON})
    assert model.enable() == (True, [])


def test_a_choice_made_after_torch_has_looked_takes_effect(model, monkeypatch):
    model.start({})
    monkeypatch.setenv(CUDA, ON)
    assert model.enable() == (True, [])


def test_other_settings_survive(model):
    model.start({CUDA: OTHERS})
    before = model.options
    model.enable()
    assert model.options == [*before, ON]


def test_another_backend_is_left_alone(model):
    model.start({CUDA: "backend:cudaMallocAsync"})
    assert model.enable() == (False, [])


def test_a_choice_made_at_run_time_wins(monkeypatch):
    model = Torch(monkeypatch, is_old=False)
    model.start({CUDA: ON})
    model.set(OFF)
    assert model.enable() == (False, [])


def test_without_cuda_they_are_off(model, monkeypatch):
    model.start({})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert model.enable() == (False, [])


@pytest.mark.skipif(
    not hasattr(torch._C, "_accelerator_getAllocatorSettings"), reason="needs a newer torch"
)
def test_torchs_own_parser_takes_the_result():
    code = """
        import torch, featstore as fs
        torch.cuda.is_available = lambda: True
        print(fs.enable_expandable_segments(), torch._C._accelerator_getAllocatorSettings())
    """
    assert run_python(code, **UNSET | {GENERAL: OTHERS}).strip() == f"True {OTHERS},{ON}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "True True 1"), ({CUDA: OFF}, "False False 0"), ({GENERAL: ON}, "True True 0")],
    ids=str,
)
def test_a_stores_first_read_decides_on_a_card(variables, expected):
    code = """
        import warnings, torch, featstore as fs
        model = torch.ones(8, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = fs.Feature(torch.ones(1 << 16, 64), device="cuda").read()
            expandable = any(part["is_expandable"] for part in torch.cuda.memory_snapshot())
            answer = fs.enable_expandable_segments()
        print(answer, expandable, sum("featstore" in str(each.message) for each in caught))
    """
    assert run_python(code, **UNSET | variables).strip() == expected
