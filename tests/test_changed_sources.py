"""A read that starts after its source has changed gives the new rows, or an error."""

import fcntl
import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.support.mounts import mounted
from tests.support.processes import run_child
from tests.support.tables import FILE_KINDS, assert_same, random_table, stored

OLD, NEW = (random_table((300, 8), torch.int32, seed) for seed in range(2))
IDS = torch.arange(0, 300, 7)
every_cache = pytest.mark.parametrize("cache", [0, 5000, "auto"])


def overwrite_in_place(new, path):
    with open(path, "r+b") as file:
        file.write(new.read_bytes())


def overwrite_and_restore_the_time(new, path):
    before = path.stat()
    overwrite_in_place(new, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def delete_and_save(new, path):
    path.unlink()
    shutil.copyfile(new, path)


def write_through_a_map(new, path):
    np.memmap(path, mode="r+")[:] = np.fromfile(new, np.uint8)


def copy_in_another_process(new, path):
    run_child("fork", shutil.copyfile, new, path)


@pytest.mark.parametrize(
    "change",
    [
        shutil.copyfile,
        os.replace,
        overwrite_in_place,
        overwrite_and_restore_the_time,
        delete_and_save,
        write_through_a_map,
        copy_in_another_process,
    ],
)
@pytest.mark.parametrize(("cache", "writable"), [(0, True), (5000, False), ("auto", True)])
@pytest.mark.parametrize("kind", FILE_KINDS)
def test_a_changed_file_gives_its_new_rows(tmp_path, kind, cache, writable, change):
    sources = [stored(table, tmp_path, kind) for table in (NEW, OLD)]
    with fs.Feature(sources[1], cache, writable=writable) as feature:
        assert_same(feature.read(IDS), OLD[IDS])
        change(*(getattr(source, "path", source) for source in sources))
        assert_same(feature.read(IDS), NEW[IDS])
        if writable:
            feature.update(OLD[:1], [5])
            assert_same(fs.Feature(sources[1]).read([4, 5]), torch.stack([NEW[4], OLD[0]]))


@every_cache
def test_each_kind_of_read_on_each_device_sees_the_change(tmp_path, device, cache):
    np.save(path := tmp_path / "x.npy", np.zeros((50, 4), np.float16))
    feature = fs.Feature(path, cache, cache, device)
    reads = [
        lambda: feature[3:9],
        lambda: feature.read([3], dtype=torch.float32),
        lambda: feature.aggregate([3, 4], [0, 1], [1]).neighbors,
        lambda: next(feature.read_async([3])).wait(),
    ]
    for value, read in enumerate(reads, start=1):
        read()
        np.save(path, np.full((50, 4), value, np.float16))
        assert (read() == value).all()


def test_a_batch_under_way_is_gathered_again(tmp_path):
    store = fs.FeatureStore({"x": (path := stored(OLD, tmp_path))}, 5000)
    batches = iter(fs.DataLoader(fs.ItemSampler(fs.ItemSet(300), 10).fetch_feature(store, ["x"])))
    next(batches)
    os.replace(stored(NEW, tmp_path), path)
    assert_same(torch.cat([batch.node_features["x"] for batch in batches]), NEW[10:])


def test_a_map_that_stays_open_is_seen_at_every_write(tmp_path):
    mapped = np.load(path := stored(OLD, tmp_path), mmap_mode="r+")
    mapped[200] = 0
    feature = fs.Feature(path)
    for value in range(1, 4):
        feature.read([200])
        mapped[200] = value
        assert (feature.read([200]) == value).all()


@pytest.mark.parametrize("owns_the_file", [True, False])
def test_changes_within_one_tick_of_a_coarse_clock_are_seen(tmp_path, monkeypatch, owns_the_file):
    if not owns_the_file:
        monkeypatch.setattr(os, "utime", mock.Mock(side_effect=PermissionError))
    with mounted(tmp_path / "coarse", "ramfs", "rw") as folder:
        (path := folder / "x").write_bytes(b"\0")
        feature = fs.Feature(fs.RawFile(path, torch.uint8), writable=True)
        for value in range(1, 40):
            if value % 2:
                feature.update(torch.zeros(1, dtype=torch.uint8), [0])
            path.write_bytes(bytes([value]))
            assert feature.read(0) == value


def test_a_link_that_is_pointed_elsewhere_is_followed(tmp_path):
    (link := tmp_path / "latest").symlink_to(stored(OLD, tmp_path))
    feature = fs.Feature(link)
    feature.read([0])
    link.unlink()
    link.symlink_to(stored(NEW, tmp_path))
    assert_same(feature.read(IDS), NEW[IDS])


@pytest.mark.parametrize("ids", [torch.tensor([155]), IDS], ids=["one row", "many rows"])
def test_one_changed_file_among_many_is_seen(tmp_path, ids):
    feature = fs.Feature(files := [stored(part, tmp_path) for part in OLD.split(10)])
    feature.read([0])
    np.save(files[15], NEW[150:160].numpy())
    assert_same(feature.read(ids), torch.cat([OLD[:150], NEW[150:160], OLD[160:]])[ids])


@every_cache
def test_a_lower_layers_file_that_is_saved_anew(tmp_path, cache):
    for layer in ("lower", "upper", "work"):
        (tmp_path / layer).mkdir()
    with fs.Feature.create(tmp_path / "lower" / "x.npy", OLD.shape, OLD.dtype) as padded:
        padded.update(OLD, range(300))
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    with mounted(tmp_path / "merged", "overlay", layers) as folder:
        feature = fs.Feature(folder / "x.npy", cache)
        assert_same(feature.read(IDS), OLD[IDS])
        np.save(folder / "x.npy", NEW.numpy())  # Its header is shorter.
        assert_same(feature.read(IDS), NEW[IDS])


@pytest.mark.parametrize(
    "other", [NEW.float(), NEW[1:], NEW.view(600, 4)], ids=["dtype", "rows", "shape"]
)
@every_cache
def test_a_file_that_becomes_another_table_is_neither_read_nor_written(tmp_path, cache, other):
    feature = fs.Feature(path := stored(OLD, tmp_path), cache, writable=True)
    feature.read([0])
    np.save(path, other.numpy())
    for attempt in (lambda: feature.read([0]), lambda: feature.update(OLD[:1], [0])):
        with pytest.raises(OSError, match=f"saved anew.*make a new feature.*{path.name}"):
            attempt()
    assert_same(fs.Feature(path).read(), other)


def test_a_renamed_file_is_still_written_and_a_deleted_one_only_read(tmp_path):
    feature = fs.Feature(path := stored(OLD, tmp_path), 0, writable=True)
    path.rename(final := tmp_path / "final.npy")
    feature.update(NEW, range(300))
    assert_same(fs.Feature(final).read(), NEW)
    final.unlink()
    with pytest.raises(FileNotFoundError, match="update would be lost"):
        feature.update(OLD[:1], [0])
    assert_same(feature.read(), NEW)


@pytest.mark.parametrize("owns_the_file", [True, False])
@every_cache
def test_two_features_on_one_file_see_each_others_updates(
    tmp_path, cache, owns_the_file, monkeypatch
):
    if not owns_the_file:
        monkeypatch.setattr(os, "utime", mock.Mock(side_effect=PermissionError))
    path = stored(torch.zeros(300, 8), tmp_path)
    for feature in [fs.Feature(path, cache, writable=True) for _ in range(2)] * 5:
        feature.update(feature.read([3]) + 1, [3])
    assert (np.load(path)[3] == 10).all()


def test_a_features_own_updates_leave_its_cache_warm(tmp_path):
    feature = fs.Feature(stored(OLD, tmp_path), writable=True)
    feature.read([0])
    for row in range(20):
        feature.update(NEW[[row]], [row])
        feature.flush()
        assert_same(feature.read([row]), NEW[[row]])
    assert feature.stats().disk_bytes_read < 2 * OLD.nbytes


def test_a_forked_child_that_writes_at_the_same_time_is_not_missed(tmp_path):
    feature = fs.Feature(stored(torch.zeros(2, 8), tmp_path), writable=True)
    feature.read([0])

    def count_in(row):
        for value in range(1, 301):
            feature.update(torch.full((1, 8), float(value)), [row])

    run_child("fork", count_in, 0, meanwhile=lambda: count_in(1))
    assert (feature.read() == 300).all()


def test_an_update_does_not_hide_a_change_that_comes_just_before_it(tmp_path, monkeypatch):
    feature, other = (fs.Feature(path, writable=True) for path in [stored(OLD, tmp_path)] * 2)
    feature.read([0])
    select = torch.index_select

    def select_beside_another_writer(*arguments, **options):
        monkeypatch.undo()
        other.update(NEW[[1]], [1])
        return select(*arguments, **options)

    monkeypatch.setattr(torch, "index_select", select_beside_another_writer)
    feature.update(NEW[[0]], [0])
    assert_same(feature.read([0, 1]), NEW[:2])


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_user_may_lock_the_file_around_an_update(tmp_path, lock):
    feature = fs.Feature(path := stored(OLD, tmp_path), writable=True)
    with open(path, "r+b") as file:
        lock(file, fcntl.LOCK_EX)
        writer = threading.Thread(target=feature.update, args=(NEW, range(300)), daemon=True)
        writer.start()
        writer.join(20)
        assert_same(torch.from_numpy(np.load(path)), NEW)


def set_data(tensor):
    tensor.data = NEW.clone()


def update_through_a_feature(tensor):
    fs.Feature(tensor).update(NEW, range(300))


def write_in_another_process(tensor):
    run_child("fork", lambda: tensor.numpy().__setitem__(slice(None), NEW.numpy()))


TENSOR_CHANGES = {
    "in place": (OLD.clone, lambda tensor: tensor.copy_(NEW)),
    "through a view": (OLD.clone, lambda tensor: tensor[:].t().copy_(NEW.t())),
    "new data": (OLD.clone, set_data),
    "second feature": (OLD.clone, update_through_a_feature),
    "strided": (lambda: OLD.t().contiguous().t(), lambda tensor: tensor.data.copy_(NEW)),
    "shared": (lambda: OLD.clone().share_memory_(), write_in_another_process),
    "inference": (
        torch.inference_mode()(OLD.clone),
        torch.inference_mode()(lambda t: t.copy_(NEW)),
    ),
}


@pytest.mark.parametrize("case", TENSOR_CHANGES)
@pytest.mark.parametrize("cache", [5000, "auto"])
def test_a_changed_tensor_gives_its_new_rows(device, cache, case):
    make, change = TENSOR_CHANGES[case]
    feature = fs.Feature(tensor := make(), cache, cache, device)
    assert_same(feature.read(IDS), OLD[IDS])
    change(tensor)
    assert_same(feature.read(IDS), NEW[IDS])


def test_a_parameter_is_read_as_it_is_though_its_version_stands_still(device):
    """Fused optimizers write as `.data` does."""
    store = fs.FeatureStore({"x": (weight := torch.nn.Parameter(torch.zeros(20, 2)))})
    pipe = fs.ItemSampler(fs.ItemSet(20), 4).fetch_feature(store, ["x"]).copy_to(device)
    for step, batch in enumerate(fs.DataLoader(pipe)):
        assert (batch.node_features["x"] == step).all()
        weight.data += 1


def test_a_tensor_that_changes_its_shape_is_refused():
    feature = fs.Feature(tensor := OLD.clone())
    feature.read([0])
    tensor.t_()
    with pytest.raises(ValueError, match=r"was torch.int32 \(300, 8\).*make a new feature"):
        feature.read([0])


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_host_reads_an_array_as_it_is_now(order):
    feature = fs.Feature(array := OLD.numpy().copy(order))
    feature.read(IDS)
    array[:] = NEW.numpy()
    assert_same(feature.read(IDS), NEW[IDS])


def test_an_array_is_read_only_while_a_gpu_caches_it(gpu):
    view = (array := OLD.numpy().copy())[:]
    features = [fs.Feature(view, device=gpu) for _ in range(2)]
    for feature in features:
        feature.read(IDS)
    features[0].update(NEW, range(300))
    assert_same(features[1].read(IDS), NEW[IDS])
    for feature in features:
        for target in (array, view):
            with pytest.raises(ValueError, match="read-only"):
                target[0] = 1
        feature.close()
    array[0] = view[1] = 1


def test_an_array_that_borrows_its_memory_is_never_cached(gpu):
    feature = fs.Feature((owner := OLD.clone()).numpy(), device=gpu)
    feature.read(IDS)
    owner.copy_(NEW)
    assert_same(feature.read(IDS), NEW[IDS])


def test_a_memmap_whose_file_is_cut_short_is_refused(tmp_path):
    feature = fs.Feature(np.load(path := stored(OLD, tmp_path), mmap_mode="r+")[100:])
    feature.read([0])
    os.truncate(path, 200)
    for attempt in (lambda: feature.read([199]), lambda: feature.update(OLD[:1], [199])):
        with pytest.raises(OSError, match=f"cut short.*{path.name}"):
            attempt()


@pytest.mark.parametrize("kind", [*FILE_KINDS, "memmap"])
def test_a_feature_cannot_be_cut_from_the_file_that_it_writes(tmp_path, kind):
    source = stored(OLD, tmp_path, kind)
    given = np.load(source, mmap_mode="r+") if kind == "memmap" else source
    with fs.FeatureStore({"x": given}, writable=True) as store:
        with pytest.raises(ValueError, match=r"without ids would cut.*ids=torch\.arange"):
            store.update("node", None, "x", NEW)
        store["x"].update(NEW, torch.arange(300))
    assert_same(fs.Feature(source).read(), NEW)


@pytest.mark.parametrize("on_disk", [False, True])
def test_read_async_takes_its_ids_when_it_is_called(tmp_path, on_disk):
    feature, ids = fs.Feature(stored(OLD, tmp_path) if on_disk else OLD, 0), IDS.clone()
    stages = feature.read_async(ids)
    ids.zero_()
    assert_same(next(stages).wait(), OLD[IDS])


def change_under_ranks(rank, path, kind, cache, writable):
    source = {"file": path, "memmap": np.load(path, mmap_mode="r"), "tensor": OLD.clone()}[kind]
    with fs.Feature(source, cache, writable=writable, group=dist.group.WORLD) as feature:
        for _ in range(20 * writable):  # The ranks' own updates, all at once, are no such change.
            feature.update(OLD[rank::4], torch.arange(300)[rank::4])
            assert_same(feature.read(IDS), OLD[IDS])
        feature.sync()
        if kind == "tensor":
            source.copy_(NEW)
        elif rank == 0:
            np.save(path, NEW.numpy())
        dist.barrier()
        with pytest.raises(OSError, match="changed after ranks had taken their shares"):
            feature.read(IDS)


@pytest.mark.parametrize("cache", [1000, "auto"])
@pytest.mark.parametrize(
    ("kind", "writable"), [("file", False), ("file", True), ("memmap", False), ("tensor", True)]
)
def test_a_change_under_a_group_is_an_error(four_ranks, tmp_path, kind, cache, writable):
    four_ranks.run(change_under_ranks, stored(OLD, tmp_path), kind, cache, writable)


def edit_a_shared_array(rank):
    array = OLD.numpy().copy()
    with fs.Feature(array, group=dist.group.WORLD), pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    array[0] = 1


def test_an_array_is_read_only_while_ranks_hold_shares_of_it(four_ranks):
    four_ranks.run(edit_a_shared_array)
