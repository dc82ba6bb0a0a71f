import numpy as np
import pytest

from bench import generate, workloads

pytestmark = pytest.mark.slow

SCALE = 0.004


def edges(workload):
    indptr = workload.array("indptr")
    return workload.array("indices"), np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def assert_symmetric(sources, targets):
    forward, backward = (
        np.sort(a.astype(np.int64) << 32 | b) for a, b in [(sources, targets), (targets, sources)]
    )
    np.testing.assert_array_equal(forward, backward)


@pytest.mark.parametrize("name", workloads.RECIPES)
def test_a_workload_follows_its_recipe(name):
    recipe, workload = workloads.RECIPES[name], workloads.load(name, SCALE)
    labels, train_ids = workload.array("labels"), workload.array("train_ids")
    sources, targets = edges(workload)

    assert len(labels) == pytest.approx(recipe.nodes * SCALE, rel=0.01)
    assert len(sources) == len(labels) * recipe.mean_degree
    assert_symmetric(sources, targets)
    inside = np.mean(labels[sources] == labels[targets])
    assert inside == pytest.approx(recipe.inside_share, abs=0.01)
    assert np.mean(labels[1:] == labels[:-1]) < 0.05, "node ids should be shuffled"
    assert len(set(train_ids)) == round(len(labels) * recipe.train_share)
    assert len(set(labels[train_ids])) == recipe.train_communities
    features = workload.array("features")
    assert (features.shape, features.dtype) == ((len(labels), recipe.width), np.float32)


def test_a_seed_fixes_the_files(tmp_path, monkeypatch):
    first, other_seed = (workloads.load("papers-like", SCALE, seed) for seed in (0, 1))
    monkeypatch.setenv("FEATSTORE_BENCH_DIR", str(tmp_path / "elsewhere"))
    again = workloads.load("papers-like", SCALE)

    assert again.folder != first.folder
    for file in first.folder.iterdir():
        assert file.read_bytes() == (again.folder / file.name).read_bytes()
        assert file.read_bytes() != (other_seed.folder / file.name).read_bytes()


def test_a_workload_is_made_once_and_never_left_half_made(bench_dir, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    made = workloads.load("papers-like", SCALE)
    monkeypatch.setattr(generate, "write_features", full_disk)

    assert workloads.load("papers-like", SCALE) == made
    with pytest.raises(OSError, match="No space"):
        workloads.load("products-like", SCALE)
    assert list(bench_dir.iterdir()) == [made.folder]


def test_the_web_graph_holds_each_link_once_in_each_direction(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATSTORE_TEST_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="FEATSTORE_TEST_DATA"):
        workloads.load("cnr-2000")

    (tmp_path / "cnr-2000").mkdir()
    links = {"indptr": [0, 3, 4, 4, 4], "indices": [1, 2, 3, 0]}  # A star; one leaf links back.
    np.savez(tmp_path / "cnr-2000" / "cnr-2000-csr.npz", **links)
    workload = workloads.load("cnr-2000")

    assert sorted(np.diff(workload.array("indptr"))) == [1, 1, 1, 3]
    assert_symmetric(*edges(workload))
