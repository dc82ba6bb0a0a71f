import pickle

import pytest
import torch

import featstore as fs
from tests.support.processes import run_python
from tests.support.tables import assert_same, random_table, stored

TABLE = random_table((100, 8))
EDGE_KEY = ("edge", "a:to:b", "w")


class Doubler:
    """A user's own feature."""

    def read(self, ids=None):
        return 2 * ids


@pytest.fixture
def store(tmp_path):
    weights = fs.Feature(TABLE[:, 0].clone(), metadata={"unit": "m"})
    features = {"x": stored(TABLE, tmp_path), EDGE_KEY: weights, "own": Doubler()}
    return fs.FeatureStore(features, "1kB", writable=True)


def test_graphbolts_methods(store):
    assert store.keys() == [("node", None, "x"), EDGE_KEY, ("node", None, "own")]
    assert store["x"] is store["node", None, "x"]
    assert (EDGE_KEY in store, "w" in store, len(store)) == (True, False, 3)
    assert (store.size("node", None, "x"), store.count(*EDGE_KEY)) == ((8,), 100)
    assert store.metadata(*EDGE_KEY) == {"unit": "m"}
    store.update("node", None, "x", TABLE[:1], [5])
    assert_same(store.read("node", None, "x", [5, 6]), TABLE[[0, 6]])
    assert_same(store.read(*EDGE_KEY), TABLE[:, 0])
    assert store.read("node", None, "own", torch.tensor([4])) == 8
    assert store.stats().rows_requested == 102


def test_errors_name_the_key(store):
    with pytest.raises(KeyError, match=r"no feature \('node', None, 'y'\).*'a:to:b'"):
        store["y"]
    with pytest.raises(KeyError, match="a key is a name or"):
        store["node", "x"]
    with pytest.raises(IndexError, match="edge/a:to:b/w has 100 rows"):
        store.read(*EDGE_KEY, [100])


def test_every_change_gives_a_new_version():
    store = fs.FeatureStore({"x": TABLE.clone()})
    versions = [store.version("x")]
    for change in (
        lambda: store["x"].update(TABLE[:1], [0]),
        lambda: store.update("node", None, "x", TABLE.clone()),
        lambda: store.__setitem__("x", TABLE),
        lambda: (store.__delitem__("x"), store.__setitem__("x", TABLE)),
    ):
        change()
        versions.append(store.version("x"))
    store["x"].read()
    assert len(set(versions)) == 5
    assert store.version("x") == versions[-1]


def test_a_removed_feature_goes_back_to_its_own_budget(store):
    feature = store["x"]
    feature.read([0])
    del store["x"]
    assert_same(feature.read(), TABLE)
    assert feature.stats().cpu.memory_bytes == TABLE.nbytes


def test_one_feature_under_two_keys_counts_once():
    feature = fs.Feature(TABLE)
    store = fs.FeatureStore({"a": feature, "b": feature})
    store["a"].read()
    assert store.stats().rows_requested == 100
    copy = pickle.loads(pickle.dumps(store))
    assert copy["a"] is copy["b"]


def test_a_store_pickles_by_path_with_its_settings(tmp_path, device):
    table = random_table((5000, 8))
    own = fs.Feature(stored(table, tmp_path, "raw"), 2000, 0, metadata={"a": 1})
    store = fs.FeatureStore({"x": stored(table, tmp_path), "y": own}, 9000, 7000, device, True)
    store["x"].read([1])
    data = pickle.dumps(store)
    assert len(data) < 2000
    copy = pickle.loads(data)
    copy["x"].update(table[:1], [9])
    assert_same(copy["x"].read([9]), table[:1])
    assert copy["x"].stats().cpu.budget_bytes == 9000
    assert copy["x"].stats().gpu.budget_bytes == (0 if device == "cpu" else 7000)
    assert (copy["y"].name, copy["y"].metadata()) == ("y", {"a": 1})
    with pytest.raises(PermissionError):
        copy["y"].update(table[:1], [9])


def test_close(store):
    with store:
        rows = store["x"].read()
    store.close()
    store.flush()
    assert_same(rows, TABLE)
    assert (store.stats().rows_requested, store.stats().cpu.memory_bytes) == (100, 0)
    for use in (store["x"].read, lambda: store["x"].update(TABLE), lambda: pickle.dumps(store)):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_importing_changes_nothing_global_and_the_cpu_needs_no_triton(tmp_path):
    code = """
        import logging, multiprocessing, os, random, signal, sys, threading, warnings
        sys.modules["triton"] = None
        import numba, numpy, torch

        def state():
            return (
                dict(os.environ), warnings.filters[:], threading.enumerate(), sys.excepthook,
                [signal.getsignal(number) for number in signal.valid_signals()],
                logging.root.handlers[:], logging.root.level, sys.getswitchinterval(),
                multiprocessing.get_start_method(allow_none=True), torch.get_num_threads(),
                torch.cuda.is_initialized(), torch.get_rng_state().tolist(), random.getstate(),
                numpy.random.get_state()[1].tolist(), numpy.geterr(),
                getattr(torch._C, "_accelerator_getAllocatorSettings", str)(),
            )

        before = state()
        import featstore as fs
        changed = [(old, new) for old, new in zip(before, state()) if old != new]
        assert not changed, changed
        assert not {"dgl", "torch_geometric", "matplotlib", "pyarrow"} & set(sys.modules)
        print(fs.Feature(sys.argv[1], 100).read([3, 1]).tolist())
    """
    assert run_python(code, stored(torch.arange(50), tmp_path)).strip() == "[3, 1]"
