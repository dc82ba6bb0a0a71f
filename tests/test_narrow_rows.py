"""Tables in bfloat16 and in int8 with scales, from `convert` to every way of reading them."""

import pickle
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
import featstore.graphbolt as gb
from featstore import cli
from featstore.datasets import DatasetError, lazy_array
from featstore.datasets.array_files import ArrayFile, save_npy
from featstore.datasets.narrowing import Narrowed
from tests.support.groups import hosts_of
from tests.support.layers import assert_aggregated, random_layer, random_numbers
from tests.support.tables import assert_same, random_ids, stored

TABLE = random_numbers((300, 22)) * torch.logspace(-1, 0, 300)[:, None]
IDS, LAYER = random_ids(300, 40), random_layer(12, 40, most=6)


def narrowed(table, folder, dtype="int8"):
    path = stored(torch.as_tensor(table), folder)
    return save_npy(Narrowed(ArrayFile(path), dtype), path.with_suffix(f".{dtype}.npy")).path


def decoded(path):
    """What the manual says that an int8 file holds."""
    rows = np.load(path)
    return torch.from_numpy((rows["int8"].T * rows["scale"]).T.copy())


def convert(folder, source, dtype, name="out"):
    """The command, on a dataset or on a table for a ring of nodes. Returns the dataset."""
    if isinstance(source, torch.Tensor):
        nodes = torch.arange(len(source))
        edges = stored(torch.stack([nodes, nodes.roll(1)]), folder)
        given = ["--edges", edges, "--features", stored(source, folder)]
    else:
        given = [source]
    cli.main(
        ["convert", *map(str, given), "--out", str(folder / name), *(dtype and ["--dtype", dtype])]
    )
    return fs.open_dataset(folder / name, cache_dir=folder / "derived")


@pytest.mark.parametrize(("cpu_cache", "gpu_cache"), [(0, 0), (2000, 1000), ("auto", "auto")])
def test_every_tier_undoes_the_scales(tmp_path, device, cpu_cache, gpu_cache):
    paths = [narrowed(part, tmp_path) for part in TABLE.split([100, 0, 200])]
    feature = fs.Feature(paths, cpu_cache, gpu_cache, device)
    rows = torch.cat([decoded(path) for path in paths])[IDS]
    assert (feature.dtype, feature.shape, feature.nbytes) == (torch.float32, TABLE.shape, 300 * 28)
    assert_same(feature.read(IDS), rows)
    assert_same(feature.read(IDS, dtype=torch.bfloat16), rows.bfloat16())
    assert_aggregated(wide := feature.aggregate(IDS, *LAYER), rows, *LAYER)
    for narrow, expected in zip(
        feature.aggregate(IDS, *LAYER, dtype=torch.half), wide, strict=True
    ):
        assert_same(narrow, expected.half())


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3), (128,), (2101,)], ids=str)
def test_a_value_is_within_half_a_step_of_its_own_row(tmp_path, shape):
    table = random_numbers((20, *shape))
    table[1], table[2] = 0, table[2] * 1e30
    path = narrowed(table, tmp_path)
    feature = fs.Feature(path)
    assert_same(rows := feature.read(), decoded(path))
    assert_same(feature.read(IDS[:0], dtype=torch.half), rows[:0].half())
    assert_same(feature.read(dtype=torch.bfloat16), rows.bfloat16())
    for row, given in zip(rows, table, strict=True):
        assert ((row - given).abs() <= max(given.abs().view(-1), default=0) / 253.9).all()


def test_zeros_and_ones_are_kept_exactly(tmp_path, capsys):
    words = (TABLE > 0.5).float()
    assert_same(convert(tmp_path, words, "int8").feature["feat"].read(), words)
    assert "int8: no value has changed" in capsys.readouterr().out


def test_tiny_rows_keep_their_signs(tmp_path):
    table = torch.cat([TABLE[:, :2], torch.tensor([[180 * 2.0**-149, -(2.0**-149)]])])
    assert fs.Feature(narrowed(table, tmp_path)).read([300]).sign().tolist() == [[1, -1]]


def test_bfloat16_is_rounded_as_torch_rounds_it(tmp_path):
    odd = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40])
    table = torch.cat([TABLE[:, :7], odd[None]])
    rows = convert(tmp_path, table, "bfloat16").feature["feat"].read()
    torch.testing.assert_close(rows, table.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [
        ("int8", np.nan, "int8 cannot hold nan; use bfloat16"),
        ("int8", -np.inf, "int8 cannot hold -inf"),
        ("int8", 1e39, "1e+39 is too large for int8"),
        ("bfloat16", 3.4e38, "3.4e+38 is too large for bfloat16"),
    ],
)
def test_a_value_that_does_not_fit_is_named(tmp_path, monkeypatch, dtype, value, cause):
    monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 1000)
    table = TABLE.double()
    table[200, 3] = value
    with pytest.raises(DatasetError, match=re.escape(f"row 200: {cause}")):
        narrowed(table, tmp_path, dtype)


def test_a_column_that_would_drown_the_others_is_refused(tmp_path):
    years = 2000 + torch.arange(300.0)[:, None] % 20
    with pytest.raises(DatasetError, match="standardise the columns"):
        narrowed(torch.cat([TABLE, years], dim=1), tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float16"])
def test_convert_prints_the_true_error(tmp_path, capsys, monkeypatch, dtype):
    monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 5000)
    table = TABLE.clone()
    table[:, 7] = 1 + table[:, 7] / 20
    errors = (convert(tmp_path, table, dtype).feature["feat"].read().double() - table).numpy()
    by_column = np.sqrt((errors**2).mean(0)) / table.double().numpy().std(0)
    printed = capsys.readouterr().out
    assert f"{dtype}: no value is off by more than {abs(errors).max():.3g};" in printed
    assert f"{np.median(by_column):.2%} of a typical" in printed
    assert f"{by_column[7]:.2%} in the worst, column 7" in printed
    assert f"300 x 22 {dtype}," in printed


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_narrow_dataset_converts_again(tmp_path, dtype):
    rows = convert(tmp_path, TABLE, dtype).feature["feat"].read()
    assert not list(tmp_path.glob("derived/**/rows.npy")), "the file is read in place"
    assert_same(convert(tmp_path, tmp_path / "out", "", "same").feature["feat"].read(), rows)
    wide = convert(tmp_path, tmp_path / "out", "float64", "wide").feature["feat"]
    assert_same(wide.read(), rows.double())


def test_no_interface_gives_the_codes(tmp_path):
    dataset = convert(tmp_path, TABLE, "int8")
    (path,) = tmp_path.glob("out/features/*")
    feature, rows = dataset.feature["feat"], decoded(path)
    assert_same(feature[IDS, 3], rows[IDS, 3])
    assert_same(next(feature.read_async(IDS)).wait(), rows[IDS])
    assert_same(pickle.loads(pickle.dumps(feature)).read(), rows)
    assert_same(gb.DiskBasedFeature(path).read_into_memory().read(), rows)
    pipe = fs.ItemSampler(fs.ItemSet(IDS, "seeds"), 40).sample_neighbor(dataset.graph, [2])
    for dtype in (None, torch.bfloat16):
        (batch,) = fs.DataLoader(pipe.fetch_feature(dataset.feature, ["feat"], dtype=dtype))
        assert_same(batch.node_features["feat"], rows[batch.input_nodes].to(dtype))
    for dtype in (torch.int8, torch.uint8):
        with pytest.raises(TypeError, match=f"not to {dtype}"):
            feature.read(IDS, dtype=dtype)
    with pytest.raises(TypeError, match="pass its path"):
        fs.Feature(np.load(path))
    with pytest.raises(TypeError):  # This is how GraphBolt itself would load it.
        torch.from_numpy(np.load(path))


def test_a_packed_copy_keeps_the_scales(tmp_path):
    graph = fs.Graph.from_edges(random_ids(300, 900), random_ids(300, 900, seed=1), num_nodes=300)
    path = narrowed(TABLE, tmp_path)
    store = fs.FeatureStore({"feat": path}, cpu_cache=3000)
    pipe = fs.ItemSampler(fs.ItemSet(IDS, "seeds"), 10).sample_neighbor(graph, [2])
    fs.pack(pipe := pipe.fetch_feature(store, ["feat"]))
    for batch in fs.DataLoader(pipe):
        assert_same(batch.node_features["feat"], decoded(path)[batch.input_nodes])
    assert store["feat"]._cache.tiers.fetcher.packed


def test_pygs_store_gives_floats(tmp_path):
    pytest.importorskip("torch_geometric")
    from featstore.interop.pyg import FeatureStore

    store = FeatureStore(fs.FeatureStore({"x": (path := narrowed(TABLE, tmp_path))}))
    assert_same(store.get_tensor(None, "x", IDS), decoded(path)[IDS])
    assert tuple(store.get_tensor_size(None, "x")) == TABLE.shape


def test_an_update_is_refused_and_not_rounded(tmp_path):
    feature = fs.Feature(path := narrowed(TABLE, tmp_path), writable=True)
    before = path.read_bytes()
    with pytest.raises(PermissionError, match="holds int8 with scales"):
        feature.update(TABLE[:1], [0])
    assert path.read_bytes() == before


def test_bytes_of_the_same_size_are_never_taken_for_scaled_rows(tmp_path):
    path, as_bytes = narrowed(TABLE, tmp_path), torch.zeros(300, 28, dtype=torch.uint8)
    for other in (as_bytes, TABLE, narrowed(TABLE[:, 1:], tmp_path)):
        with pytest.raises(ValueError, match=r"shards must agree.*scaled int8 \(22,\)"):
            fs.Feature([path, other])
    feature = fs.Feature(path)
    narrowed(-TABLE, tmp_path).replace(path)
    assert_same(feature.read(), decoded(path))
    stored(as_bytes, tmp_path).replace(path)
    with pytest.raises(OSError, match="it was scaled int8"):
        feature.read()


def test_a_record_of_another_layout_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(3, [("int8", "i1", 4), ("scale", "f4"), ("zero", "f4")]))
    with pytest.raises(TypeError, match="no torch equivalent"):
        fs.Feature(tmp_path / "x.npy")


def read_in_a_group(rank, path):
    with hosts_of(2), fs.Feature(path, rank % 2 * 10**6, group=dist.group.WORLD) as feature:
        assert feature.shape == TABLE.shape
        assert_same(feature.read(), decoded(path))
        assert_aggregated(feature.aggregate(IDS, *LAYER), decoded(path)[IDS], *LAYER)


def test_a_reader_group_passes_the_rows_on_as_they_are_stored(four_ranks, tmp_path):
    four_ranks.run(read_in_a_group, narrowed(TABLE, tmp_path))
