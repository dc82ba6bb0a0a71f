"""Any training program gives the same rows on `fs.Embedding` and on `nn.Embedding(sparse=True)`."""

import copy
import io
import math

import pytest
import torch

import featstore as fs
from tests.support.training import HAS_SCALER, OPTIMIZERS, rows_of, scaler_for_the_cpu

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

ROWS, WIDTH = 60, 3
START = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
LOSSES = {
    "plain": lambda model, ids: model.table(ids).sin().sum(),
    # Autograd gives the rows and the offsets views of one gradient, and then adds to the latter.
    "shared": lambda model, ids: (model.table(ids[None]) + model.offsets[None]).sin().sum(),
    "twice": lambda model, ids: (model.table(ids) * model.table(ids.flip(0))).sin().sum(),
    "expanded": lambda model, ids: model.table(ids).sum(),
    "in place": lambda model, ids: model.table(ids).mul_(2).sin().sum(),
}


class Run:
    """The steps that programs are made of. Subclasses say what differs between the two tables."""

    def __init__(self, rule, cpu_cache, with_scaler):
        self.rule, self.cpu_cache, self.with_scaler = rule, cpu_cache, with_scaler
        self.saved, self.best = None, None
        self.build()

    def build(self):
        self.model = torch.nn.Module()
        self.model.offsets = torch.nn.Parameter(torch.zeros(4, WIDTH))
        self.model.table, self.optimizer, self.dense = self.make()
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.scaler = scaler_for_the_cpu(self.with_scaler)
        self.scaler.scale(torch.ones(()))  # It makes its scale at first use.

    @property
    def parts(self):
        return self.model, self.optimizer, self.dense, self.scheduler, self.scaler

    def backward(self, kind, ids, factor=1.0):
        if (loss := LOSSES[kind](self.model, torch.tensor(ids)) * factor).requires_grad:
            self.scaler.scale(loss).backward()

    def given_gradient(self, ids):
        gradient = torch.ones(4, WIDTH) * self.scaler.get_scale()
        if (rows := self.model.table(torch.tensor(ids))).requires_grad:
            rows.backward(gradient)
        gradient.fill_(math.nan)

    def zero(self, caller, set_to_none):
        callers = {"model": self.model, "table": self.model.table, "optimizer": self.optimizer}
        callers[caller].zero_grad(set_to_none)

    def skip_a_bad_batch(self, ids, set_to_none):
        self.backward("plain", ids, math.nan)
        self.model.zero_grad(set_to_none)

    def overflow(self, ids):
        if self.with_scaler:
            self.backward("shared", ids, math.inf)
            self.step(None, True, True)

    def step(self, clip, dense_first, set_to_none):
        optimizers = [(self.dense, self.model.offsets), (self.optimizer, self.table_parameter)]
        stepping = [own for own, parameter in optimizers if parameter.grad is not None]
        if clip and stepping:
            for optimizer in stepping:
                self.scaler.unscale_(optimizer)
            self.clip(*clip)
        for optimizer in stepping[:: 1 if dense_first else -1]:
            self.scaler.step(optimizer)
        if stepping:
            self.scaler.update()
        self.model.offsets.grad = None
        self.after_step(set_to_none)

    def start_the_next(self):
        self.pause(False)
        self.backward("expanded", [0])

    def schedule(self):
        self.scheduler.step()

    def pause(self, is_paused):
        self.model.requires_grad_(not is_paused)

    def save(self):
        torch.save([part.state_dict() for part in self.parts], file := io.BytesIO())
        self.saved, self.best = file.getvalue(), copy.deepcopy(self.model.state_dict())

    def load(self, afresh):
        if self.saved:
            if afresh:
                self.build()
            self.model.zero_grad()
            states = torch.load(io.BytesIO(self.saved), weights_only=True)
            for part, state in zip(self.parts, states, strict=True):
                part.load_state_dict(state)

    def load_the_weights_alone(self):
        if self.best:
            self.model.load_state_dict(self.best)

    def edit_the_state_dict(self):
        self.model.state_dict()["table.weight"][::2] *= 0.5


class Ours(Run):
    def make(self):
        kind, _, settings = OPTIMIZERS[self.rule]
        self.model.table = fs.Embedding(ROWS, WIDTH, kind(**settings), cpu_cache=self.cpu_cache)
        self.model.table.assign(START)
        self.table_parameter = self.model.table.anchor
        return self.model.table, self.model.table.optimizer, dense(self.model.parameters())

    def clip(self, function, *arguments):
        function(self.model.parameters(), *arguments)

    def after_step(self, set_to_none):
        if set_to_none is not None:  # A step discards the gradient even if nothing zeroes it.
            self.model.zero_grad(set_to_none)
        elif self.table_parameter.grad is not None:
            self.start_the_next()


class Torchs(Run):
    def make(self):
        _, kind, settings = OPTIMIZERS[self.rule]
        table = torch.nn.Embedding.from_pretrained(START.clone(), freeze=False, sparse=True)
        self.table_parameter = table.weight
        table.weight.register_hook(torch.clone)  # Or it would keep a gradient that it was given.
        return table, kind(table.parameters(), **settings), dense([self.model.offsets])

    def clip(self, function, *arguments):
        """Torch cannot clip a sparse gradient, so its values are clipped as a dense one."""
        parameters, weight = [self.model.offsets], self.table_parameter
        if weight.grad is not None and weight.grad._nnz():
            weight.grad = weight.grad.coalesce()
            parameters.append(torch.zeros_like(weight.grad.values()))
            parameters[-1].grad = weight.grad.values()
        if any(parameter.grad is not None for parameter in parameters):
            function(parameters, *arguments)

    def after_step(self, set_to_none):
        had_gradient = self.table_parameter.grad is not None
        self.model.zero_grad(bool(set_to_none))
        if set_to_none is None and had_gradient:
            self.start_the_next()


def dense(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def call(name, *arguments):
    return st.tuples(st.just(name), *arguments)


ids = st.lists(st.integers(0, ROWS - 1) | st.integers(0, 2), min_size=4, max_size=4)
clips = st.sampled_from(
    [
        None,
        (torch.nn.utils.clip_grad_norm_, 0.5),
        (torch.nn.utils.clip_grad_norm_, 0.5, math.inf),
        (torch.nn.utils.clip_grad_norm_, 0.5, 1, False, torch.__version__ >= "2.4"),  # foreach
        (torch.nn.utils.clip_grad_value_, 0.3),
    ]
)
backward = call("backward", st.sampled_from(list(LOSSES)), ids) | call("given_gradient", ids)
anything = st.one_of(
    backward,
    call("zero", st.sampled_from(["model", "table", "optimizer"]), st.booleans()),
    call("skip_a_bad_batch", ids, st.booleans()),
    call("overflow", ids),
    call("schedule"),
    call("pause", st.booleans()),
    call("save"),
    call("load", st.booleans()),
    call("load_the_weights_alone"),
    call("edit_the_state_dict"),
)
step = call("step", clips, st.booleans(), st.sampled_from([True, False, None]))
iterations = st.tuples(st.lists(anything, max_size=4), st.lists(backward, max_size=3), step)
programs = st.lists(iterations, min_size=2, max_size=6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("examples", [20, pytest.param(250, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cpu_cache", ["auto", 0], ids=["in memory", "on disk"])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_any_program_trains_both_alike(rule, cpu_cache, examples):
    @hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs, st.booleans())
    def check(program, with_scaler):
        runs = [kind(rule, cpu_cache, with_scaler and HAS_SCALER) for kind in (Ours, Torchs)]
        for others, backwards, last in program:
            for run in runs:
                for name, *arguments in (*others, *backwards, last):
                    getattr(run, name)(*arguments)
            ours, torchs = ([rows_of(run.model.table), run.model.offsets] for run in runs)
            torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-4)
            assert runs[0].scaler.get_scale() == runs[1].scaler.get_scale()
        runs[0].model.table.close()

    check()
