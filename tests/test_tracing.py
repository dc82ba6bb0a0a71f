"""Under any of torch's tracers and modes, a call gives its right result or is refused."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import featstore as fs
from tests.support.tables import stored

TABLE, IDS = torch.arange(40.0).view(10, 4), torch.tensor([1, 2, 3])


class Observing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def within(context):
    def run(call):
        with context():
            return call(IDS)

    return run


REFUSED = {
    "fake": within(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "functionalize": lambda call: torch.func.functionalize(call)(IDS),
    "vmap": lambda call: torch.vmap(call)(IDS[None]),
    "grad": lambda call: torch.func.grad(lambda x: (x, call(IDS)), has_aux=True)(torch.ones(())),
    "make_fx": lambda call: make_fx(call)(IDS),
    "pre-dispatch": lambda call: make_fx(call, pre_dispatch=True)(IDS),
    "jit": lambda call: torch.jit.trace(call, IDS),
}
WORKING = {
    "observer": within(Observing),
    "inference": within(torch.inference_mode),
    "meta": within(lambda: torch.device("meta")),
}


@pytest.fixture
def calls(tmp_path):
    """Functions of `IDS` that each return those rows of `TABLE`."""
    memory, disk = fs.Feature(TABLE.clone()), fs.Feature(stored(TABLE, tmp_path), 0, writable=True)
    store, rows = fs.FeatureStore({"x": TABLE}), TABLE[IDS]
    pipe = fs.ItemSampler(fs.ItemSet(IDS), 3).sample_neighbor(fs.Graph.from_edges([2], [3]), [1])
    embedding = fs.Embedding(10, 4, fs.SparseSGD())
    embedding.assign(TABLE)
    return [
        lambda ids: memory.read(ids),
        lambda ids: memory.read([1, 2, 3]),
        lambda ids: disk[1:4],
        lambda ids: disk.aggregate(ids, [0, 0, 0, 0], []).own,
        lambda ids: next(disk.read_async(ids)).wait(),
        lambda ids: memory.update(rows, ids) or rows,
        lambda ids: disk.update(rows * 1, [1, 2, 3]) or rows,
        lambda ids: fs.Feature(rows * 1).read(),
        lambda ids: next(iter(pipe.fetch_feature(store, ["x"]))).node_features["x"],
        lambda ids: embedding(ids),
        lambda ids: embedding.assign(TABLE) or rows,
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", REFUSED)
def test_a_tracer_is_refused_and_leaves_all_as_it_was(calls, mode):
    for call in calls:
        with pytest.raises(RuntimeError, match="featstore cannot run under"):
            REFUSED[mode](call)
        assert torch.equal(call(IDS), TABLE[IDS])


@pytest.mark.parametrize("mode", WORKING)
def test_other_modes_give_the_rows(calls, mode):
    for call in calls:
        assert torch.equal(WORKING[mode](call), TABLE[IDS])


@pytest.mark.slow
def test_a_compiled_function_reads_the_rows_as_they_are_and_trains():
    feature, embedding = fs.Feature(TABLE.clone()), fs.Embedding(10, 4, fs.SparseSGD(1), std=0)
    compiled = torch.compile(
        lambda ids: 2 * feature.read(ids) + embedding(ids), backend="aot_eager"
    )
    compiled(IDS).sum().backward()
    embedding.optimizer.step()
    feature.update(-TABLE, range(10))
    assert torch.equal(compiled(IDS + 1), -2 * TABLE[2:5] - torch.tensor([[1], [1], [0]]))


@pytest.mark.parametrize("make", [FakeTensorMode().from_tensor, lambda t: t.to("meta")])
def test_a_tensor_with_no_memory_is_refused(make):
    with pytest.raises(TypeError, match="no memory of its own"):
        fs.Feature(TABLE.clone()).update(make(TABLE), range(10))
    with pytest.raises(TypeError, match="must be a"):
        fs.Feature(make(TABLE))
