import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.tables import (
    FILE_KINDS,
    MEMORY_KINDS,
    assert_same,
    random_ids,
    random_table,
    sparse_file,
    stored,
)

TABLE = random_table((100, 33))
IDS = torch.cat([random_ids(100, 30), torch.tensor([99, 0, 99])])
DTYPES = "bool uint8 int16 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"
BUDGETS = {"none": (0, 0), "slots": (1500, 1500), "cpu": ("1MiB", 1500), "whole": ("auto", "auto")}
every_budget = pytest.mark.parametrize("budgets", BUDGETS.values(), ids=BUDGETS)


@pytest.fixture
def path(tmp_path):
    return stored(TABLE, tmp_path)


@every_budget
@pytest.mark.parametrize("kind", FILE_KINDS + MEMORY_KINDS)
def test_read_update_read(tmp_path, device, kind, budgets):
    source, table = stored(TABLE, tmp_path, kind), TABLE.clone()
    feature = fs.Feature(source, *budgets, device, writable=True)
    assert_same(feature.read(IDS), table[IDS])
    changed = IDS.unique()[::2]
    table[changed] = random_table((len(changed), 33), seed=1)
    feature.update(table[changed], changed)
    assert_same(feature.read(IDS), table[IDS])
    assert_same(fs.Feature(source).read(), table)


@pytest.mark.parametrize("row_shape", [(), (33,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in DTYPES.split()], ids=str)
def test_dtypes_and_row_shapes(tmp_path, device, dtype, row_shape):
    table = random_table((20, *row_shape), dtype)
    feature = fs.Feature([stored(table[:15], tmp_path), table[15:]], 0, 0, device)
    assert (feature.dtype, feature.size(), feature.count()) == (dtype, row_shape, 20)
    rows = feature.read([19, 14, 0])
    for row, index in zip(rows, [19, 14, 0], strict=True):  # Older torch cannot gather float8.
        assert_same(row, table[index])


@every_budget
@pytest.mark.parametrize("sizes", [[30, 70], [0, 5, 0], [1, 0, 1, 97, 1], [0], [0, 0]], ids=str)
def test_uneven_shards(tmp_path, device, sizes, budgets):
    table, kinds = TABLE[: sum(sizes)], ["npy", "tensor", "raw", "fortran", "array"]
    shards = map(stored, table.split(sizes), [tmp_path] * 5, kinds)
    feature = fs.Feature(list(shards), *budgets, device)
    for _ in range(2):
        assert_same(feature.read(), table)


@pytest.mark.parametrize(
    "ids",
    [
        IDS[:30].view(15, 2)[:, 0],
        IDS[:30].view(5, 6).T,
        IDS[:1].expand(4),
        IDS.int(),
        IDS.to(torch.uint8),
        IDS.numpy()[::-1],
        IDS.numpy().astype(">u8"),
        np.broadcast_to(IDS.numpy(), IDS.shape),
        IDS.tolist(),
        range(3, 9),
        7,
        torch.tensor(7),
        [],
        torch.empty((0, 3), dtype=torch.int64),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_ids_in_any_form(path, device, ids):
    expected = TABLE[torch.from_numpy(np.array(np.asarray(ids), np.int64))]
    assert_same(fs.Feature(path, 1500, 1500, device).read(ids), expected)


@pytest.mark.parametrize(
    "index",
    [
        IDS,
        IDS.numpy(),
        5,
        slice(None),
        slice(-10, None, 3),
        slice(5, 5),
        torch.arange(100) % 3 == 0,
        np.arange(100) > 90,
        (IDS, slice(2, 5)),
        (slice(3), 0),
        (4, 7),
    ],
    ids=lambda index: type(index).__name__,
)
def test_indexing_is_a_tensors(path, index):
    assert_same(fs.Feature(path, 1500)[index], TABLE[index])


@every_budget
@pytest.mark.parametrize("bad", [-1, 100, 2**40])
def test_an_id_out_of_range_is_named(path, device, budgets, bad):
    feature = fs.Feature(path, *budgets, device, writable=True)
    with pytest.raises(IndexError, match=rf"id {bad} at position 1 .*{path.name} has 100 rows"):
        feature.read([3, bad])
    with pytest.raises(IndexError, match=f"id {bad} "):
        feature.update(torch.zeros(2, 33), [3, bad])
    assert_same(feature.read([3]), TABLE[[3]])


@pytest.mark.parametrize("ids", [[1.0], torch.ones(2).bfloat16(), torch.ones(100).bool(), "1"])
def test_ids_must_be_integers(ids):
    with pytest.raises(TypeError, match="ids must be integers"):
        fs.Feature(TABLE).read(ids)


def test_a_mask_must_cover_the_table():
    with pytest.raises(IndexError, match=r"needs shape \(100,\)"):
        fs.Feature(TABLE)[torch.ones(99, dtype=torch.bool)]


@every_budget
def test_of_repeated_ids_the_last_wins(path, device, budgets):
    feature, values = fs.Feature(path, *budgets, device, writable=True), random_table((40, 33))
    feature.read([5, 6])
    feature.update(values, [5, 6] * 20)
    assert_same(feature.read([5, 6]), values[-2:])


def test_an_update_may_come_from_the_source_itself(device):
    source = TABLE.clone()
    feature = fs.Feature(source, 0, 1500, device)
    feature.read([1, 2])
    feature.update(source[:-1], torch.arange(1, 100))
    assert_same(feature.read(), torch.cat([TABLE[:1], TABLE[:-1]]))


def test_an_update_takes_strided_values_with_gradients(path):
    feature, values = fs.Feature(path, writable=True), torch.rand(33, 3, 2, requires_grad=True)
    ids = torch.arange(6).view(2, 3)
    feature.update(values.permute(2, 1, 0), ids)
    assert_same(feature.read(ids), values.permute(2, 1, 0))


@pytest.mark.parametrize(
    ("value", "ids", "error", "message"),
    [
        (torch.zeros(1, 33).double(), [0], TypeError, "float32, but the value is torch.float64"),
        (torch.zeros(33), [0, 1], ValueError, r"shape \(2, 33\), not \(33,\)"),
        (torch.zeros(2, 33), [0, 100], PermissionError, r"\.npy.*writable=True"),
        (torch.tensor(1.0), None, ValueError, "single value"),
    ],
)
def test_a_refused_update_changes_nothing(path, value, ids, error, message):
    feature = fs.Feature([TABLE.clone(), path])
    with pytest.raises(error, match=message):
        feature.update(value, ids)
    assert feature.version == 0
    assert_same(feature.read(), TABLE.repeat(2, 1))


@pytest.mark.parametrize(
    ("source", "reason"),
    [(np.frombuffer(bytes(8), np.float32), "read-only"), (torch.zeros(1).expand(2), "expanded")],
)
def test_memory_that_cannot_be_written_is_still_read(device, source, reason):
    feature = fs.Feature(source, device=device)
    with pytest.raises(PermissionError, match=reason):
        feature.update(torch.ones(1), [0])
    assert_same(feature.read(), torch.zeros(2))


@every_budget
def test_rebinding_touches_no_file(path, device, budgets):
    feature, before = fs.Feature(path, *budgets, device), path.read_bytes()
    feature.read(IDS)
    other = random_table((120, 2, 5), torch.bfloat16)
    feature.update(other)
    assert (feature.shape, feature.version) == (other.shape, 1)
    assert_same(feature.read(IDS + 20), other[IDS + 20])
    feature.update(other[:1].clone(), [7])
    assert_same(feature.read(7), other[0])
    assert path.read_bytes() == before


def test_two_views_of_one_tensor_and_one_with_no_rows(device):
    views = [TABLE[:60], TABLE[40:], TABLE[:0], TABLE]
    features = [fs.Feature(view, 0, 0, device) for view in views]
    for feature in features:
        feature.read()
    while features:
        assert_same(features.pop(0).read(), views.pop(0))


@pytest.mark.parametrize("first", ["read", "update"])
def test_a_tensor_may_move_to_shared_memory(device, first):
    source, table = TABLE.clone(), TABLE.clone()
    feature = fs.Feature(source, 0, 0, device)
    feature.read([0])
    source.share_memory_()  # As passing it to another process does. It frees the old memory.
    source[50] = table[50] = 1.0
    if first == "update":
        table[9] = 2.0
        feature.update(table[[9]], [9])
    assert_same(feature.read(), table)
    assert_same(source, table)


@pytest.mark.parametrize("cache", [0, "64KiB"])
@pytest.mark.parametrize(("num_rows", "width"), [(2**33 + 5, 1), (2**25, 257)])
def test_a_table_past_32_bits(tmp_path, device, num_rows, width, cache):
    ids, rows = [num_rows - 1, 1, num_rows // 2 + 1], random_table((3, width), torch.uint8)
    source = sparse_file(tmp_path / "huge", num_rows, dict(zip(ids, rows, strict=True)))
    feature = fs.Feature(source, cache, cache, device, writable=True)
    assert_same(feature.read(ids), rows)
    feature.update(rows.flip(0), ids)
    assert_same(feature.read(ids), rows.flip(0))
    assert_same(fs.Feature(source, 0).read(ids), rows.flip(0))


@pytest.mark.slow
def test_a_read_of_more_ids_than_one_plan_takes(tmp_path):
    table, ids = random_table((3000,), torch.uint8), random_ids(50, 2**24 + 77)
    feature = fs.Feature(stored(table, tmp_path), 2900)
    feature.read(torch.arange(45))
    assert torch.equal(feature.read(ids), table[ids])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], ValueError, "at least one shard"),
        ([TABLE, TABLE[:, :3]], ValueError, r"shards must agree.*\(33,\).*shard 1.*\(3,\)"),
        ([TABLE, TABLE[:0].double()], ValueError, "shards must agree.*float64"),
        ([[1.0, 2.0]], TypeError, "shard 0 is of type list"),
        (torch.eye(3).to_sparse(), TypeError, "dense"),
        (np.array(["a"]), TypeError, "numbers or bools"),
        ("no-such-file.npy", FileNotFoundError, "no-such-file.npy"),
    ],
)
def test_bad_sources(source, error, message):
    with pytest.raises(error, match=message):
        fs.Feature(source)


def test_create_replaces_a_file_on_request_and_keeps_it_after_an_error(tmp_path):
    np.save(path := tmp_path / "out.npy", np.ones((3, 2), np.float32))
    for shape, options in [((-1, 2), {}), ((4, 2), {"cpu_cache": "plenty"})]:
        with pytest.raises(ValueError, match=r"shape|cpu_cache"):
            fs.Feature.create(path, shape, torch.int64, overwrite=True, **options)
    assert np.load(path).sum() == 6
    path.chmod(0o600)
    with fs.Feature.create(path, (4,), torch.int64, overwrite=True) as feature:
        feature.update(torch.tensor([7]), [1])
    assert np.load(path).tolist() == [0, 7, 0, 0]
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]
