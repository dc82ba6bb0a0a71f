"""A packed copy changes what the disk reads, and nothing that a user sees."""

import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.cli import main
from featstore.datasets import pack as packing
from featstore.storage import packed
from featstore.storage.reader import DiskReader
from tests.datasets import files
from tests.pipeline import world
from tests.pipeline.world import NODES, OUTSIDERS, TENTH, contents, fetched
from tests.support.mounts import mounted
from tests.support.tables import assert_same, random_ids, random_table, stored

SEEDS = np.concatenate([world.COMMUNITY, OUTSIDERS[:400]])


@pytest.fixture(autouse=True)
def _few_batches(monkeypatch):
    monkeypatch.setattr(packing, "_MOST_BATCHES", 200)


@pytest.fixture(autouse=True)
def _even_on_tmpfs(monkeypatch, request):
    """On some systems that is where the tests' files are."""
    if "tmpfs" not in request.node.name:
        monkeypatch.setattr(packing, "_memory_devices", set)


def copies(folder):
    return sorted(folder.rglob(packed.FILE_NAME))


def uses_a_copy(feature):
    rows = feature._cache.tiers.fetcher.packed
    return rows is not None and rows.copy.is_current


@pytest.fixture
def path(tmp_path):
    """A table that has been packed."""
    with world.make_store(tmp_path) as store:
        assert fs.pack(fetched(store, SEEDS, 40)) == copies(tmp_path)
    return tmp_path / "feat.npy"


STEPS = st.sampled_from(["next"] * 8 + ["update", "save", "delete", "pack", "resize"])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    kinds=st.lists(st.sampled_from(["npy", "npy", "raw", "tensor", "fortran"]), max_size=3),
    width=st.sampled_from([33, 64]),
    budget=st.sampled_from([0, TENTH // 4, TENTH, 4 * TENTH]),
    batch_size=st.sampled_from([10, 400]),
    fanouts=st.sampled_from([[3, 3], [2], [-1, 2]]),
    steps=st.lists(STEPS, min_size=8, max_size=16),
)
def test_batches_are_those_of_a_plain_pipe_over_a_plain_tensor(
    tmp_path_factory, kinds, width, budget, batch_size, fanouts, steps
):
    def pipe(store):
        start = world.sampler(OUTSIDERS[:8000], batch_size).sample_neighbor(world.graph(), fanouts)
        return start.fetch_feature(store, ["feat"])

    folder, table = tmp_path_factory.mktemp("packed"), world.rows(range(NODES), width)
    parts = table.tensor_split(len(kinds) + 1)
    shards = [stored(part, folder, kind) for part, kind in zip(parts, ["npy", *kinds], strict=True)]
    plain = fs.FeatureStore({"feat": table})
    with fs.FeatureStore({"feat": shards}, budget, writable=True) as store:
        fs.pack(fetched(store, SEEDS, 400))
        ours, expected = iter(fs.DataLoader(pipe(store))), iter(pipe(plain))
        for number, step in enumerate(steps):
            if step == "next":
                assert contents(next(ours)) == contents(next(expected))
            elif step == "update":
                ids = random_ids(NODES, 3000, number).unique()
                table[ids] += 1
                store["feat"].update(table[ids], ids)
            elif step == "save":
                parts[0].add_(1)
                np.save(folder / "new.npy", parts[0].numpy())
                os.replace(folder / "new.npy", shards[0])
            elif step == "delete":
                for copy in copies(folder):
                    copy.unlink()
            elif step == "pack":
                fs.pack(fetched(store, OUTSIDERS[:800], 400))
            else:
                store.resize(cpu_cache=2 * TENTH)
        del ours
        assert_same(store["feat"].read(), table)


def test_a_later_run_finds_the_copy_and_reads_fewer_bytes_within_its_budget(path):
    def later_epochs():
        with fs.FeatureStore({"feat": path}, TENTH) as store:
            loader = fs.DataLoader(fetched(store, SEEDS, 10))
            world.check(loader)
            before = store.stats().disk_bytes_read
            for _ in range(5):  # One epoch's bytes depend on how far the loader has read ahead.
                world.check(loader)
            world.assert_at_rest(store)
            assert store.stats().cpu.memory_bytes <= TENTH
            return store.stats().disk_bytes_read - before, store["feat"]._cache.capacity.slots

    with_copy, fewer_slots = later_epochs()
    shutil.rmtree(path.with_name("feat.npy.packed"))
    without, slots = later_epochs()
    assert with_copy < 0.9 * without
    assert slots - fewer_slots >= NODES // (2 * world.ROW_BYTES)


def test_batches_that_each_read_the_whole_file_go_without_the_copy(path):
    """A run of hot rows shortens their passes more than the zones do."""
    with fs.FeatureStore({"feat": path}, TENTH) as store:
        world.check(fs.DataLoader(fetched(store, np.arange(NODES), 2000)))
        assert not uses_a_copy(store["feat"])
        assert world.share_cached(store["feat"], torch.arange(NODES // 20)) == 1
        world.assert_at_rest(store)
    assert len(copies(path.parent)) == 1


def test_on_each_device(path, device):
    with fs.FeatureStore({"feat": path}, TENTH, TENTH // 10, device) as store:
        assert world.check(fs.DataLoader(fetched(store, SEEDS[::20], 5))) == 8
        assert uses_a_copy(store["feat"])


def test_a_file_rewritten_with_its_old_time_loses_its_copy(path):
    old = path.stat()
    np.save(path, -world.rows(range(NODES)).numpy())
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert_same(fs.Feature(path, TENTH).read(SEEDS), -world.rows(SEEDS))
    assert not copies(path.parent)


def test_an_update_through_one_feature_reaches_another(path):
    reader, writer = fs.Feature(path, TENTH), fs.Feature(path, 0, writable=True)
    reader.read([0])
    assert uses_a_copy(reader)
    writer.update(torch.ones(len(SEEDS), world.WIDTH), SEEDS)
    assert (reader.read(SEEDS) == 1).all()
    assert not copies(path.parent)


@pytest.mark.parametrize("damage", ["empty", "short", "index"])
def test_a_damaged_copy_is_not_used(path, damage):
    with copies(path.parent)[0].open("r+b") as file:
        if damage == "index":
            zone = file.read(1)[0]
            file.seek(0)
            file.write(bytes([zone % (packed.ZONES - 1) + 1]))
        else:
            file.truncate(0 if damage == "empty" else file.seek(-1, os.SEEK_END))
    feature = fs.Feature(path, TENTH)
    assert_same(feature.read(SEEDS), world.rows(SEEDS))
    assert not uses_a_copy(feature)


def test_a_copy_of_another_version_is_not_used(path, monkeypatch):
    monkeypatch.setattr(packed, "FORMAT_VERSION", 2)
    feature = fs.Feature(path, TENTH)
    feature.read([0])
    assert not uses_a_copy(feature)


@pytest.mark.parametrize("event", ["change", "interrupt"])
def test_packing_that_goes_wrong_leaves_nothing(tmp_path, monkeypatch, event):
    store, fetch = world.make_store(tmp_path), DiskReader.fetch

    def disturbed(*arguments):
        fetch(*arguments)
        if event == "interrupt":
            raise KeyboardInterrupt
        world.write_table(tmp_path / "feat.npy")

    monkeypatch.setattr(DiskReader, "fetch", disturbed)
    with pytest.raises(KeyboardInterrupt if event == "interrupt" else OSError):
        fs.pack(fetched(store))
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["feat.npy"]


def test_beside_a_read_only_file_the_cache_folder_takes_the_copy(tmp_path, monkeypatch):
    store, access = world.make_store(tmp_path), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    (copy,) = fs.pack(fs.DataLoader(fetched(store)))
    assert copy.is_relative_to(os.environ["FEATSTORE_CACHE_DIR"])
    assert_same(store["feat"].read(SEEDS), world.rows(SEEDS))
    assert uses_a_copy(store["feat"])


def test_packing_leaves_the_pipes_epoch_alone(tmp_path):
    pipe = fetched(world.make_store(tmp_path))
    state = pipe.state_dict()
    fs.pack(pipe)
    assert pipe.state_dict() == state


def test_what_cannot_be_packed_is_named(tmp_path):
    with pytest.raises(ValueError, match="no feature from a row-major file"):
        fs.pack(fetched(fs.FeatureStore({"feat": world.rows(range(NODES))})))
    with pytest.raises(ValueError, match="no batches"):
        fs.pack(fetched(world.make_store(tmp_path), SEEDS[:0]))
    with pytest.raises(TypeError, match="not list"):
        fs.pack([])


def test_tmpfs_is_refused_as_its_times_miss_writes(tmp_path):
    with (
        mounted(tmp_path / "memory", "tmpfs", "size=20m") as folder,
        world.make_store(folder) as store,
        pytest.raises(ValueError, match="on tmpfs"),
    ):
        fs.pack(fetched(store))


def test_rows_that_are_all_alike_get_no_copy(tmp_path):
    pipe = world.sampler(np.arange(NODES), 2000).fetch_feature(world.make_store(tmp_path), ["feat"])
    with pytest.warns(UserWarning, match="equally often"):
        assert fs.pack(pipe) == copies(tmp_path) == []


def test_a_killed_runs_draft_is_removed_by_the_next(path):
    folder = copies(path.parent)[0].parent
    (draft := folder.with_name(f".{folder.stem}.older.partial") / "new").mkdir(parents=True)
    (draft / packed.FILE_NAME).touch()
    fs.pack(fetched(fs.FeatureStore({"feat": path})))
    assert list(folder.parent.iterdir()) == [folder]


def test_an_update_gives_the_index_back_to_the_cache(path):
    with fs.FeatureStore({"feat": path}, TENTH, writable=True) as store:
        world.check(fs.DataLoader(fetched(store)))
        store["feat"].update(world.rows([0]), [0])
        world.check(fs.DataLoader(fetched(store)))
        cache = store["feat"]._cache
        assert not cache.capacity.reads_packed
        assert cache.tiers.fetcher.packed is None
        assert len(cache.profile.zone_sizes) == 1


def test_a_copy_outlives_a_change_in_memory_and_is_found_through_a_link(tmp_path):
    table = world.rows(range(NODES))
    file, rest = stored(table[:-100], tmp_path), table[-100:]
    store = fs.FeatureStore({"feat": [file, rest]}, TENTH)
    fs.pack(fetched(store, SEEDS, 40))
    store["feat"].read([0])
    rest += 1
    assert_same(store["feat"].read(), table)
    (tmp_path / "link.npy").symlink_to(file)
    linked = fs.Feature([tmp_path / "link.npy", rest], TENTH)
    assert_same(linked.read(), table)
    assert uses_a_copy(linked)


def test_a_typed_graph_with_edge_features(tmp_path):
    ends = random_ids(3000, 9000), random_ids(2000, 9000, 1)
    graph = fs.Graph.from_edges({"a:to:b": ends}, num_nodes={"a": 3000, "b": 2000})
    keys = [("node", "a", "x"), ("node", "b", "x"), ("edge", "a:to:b", "w")]
    tables = dict(zip(keys, (random_table((n, 32)) for n in (3000, 2000, 9000)), strict=True))
    store = fs.FeatureStore({key: stored(t, tmp_path) for key, t in tables.items()}, 400_000)

    def pipe(store):
        seeds = fs.HeteroItemSet({"b": fs.ItemSet(torch.arange(300))})
        sampled = fs.ItemSampler(seeds, 30, shuffle=True, seed=0).sample_neighbor(graph, [3])
        return sampled.fetch_feature(store, {"a": ["x"], "b": ["x"]}, {"a:to:b": ["w"]})

    assert len(fs.pack(pipe(store))) == 3
    for ours, plain in zip(fs.DataLoader(pipe(store)), pipe(fs.FeatureStore(tables)), strict=True):
        for key, rows in plain.node_features.items():
            assert_same(ours.node_features[key], rows)
        assert_same(ours.edge_features[0]["a:to:b", "w"], plain.edge_features[0]["a:to:b", "w"])
    assert any(uses_a_copy(store[key]) for key in keys if store[key]._cache.tiers.fetcher)


def train_in_a_group(rank, path, writable):
    with fs.Feature(path, TENTH, group=dist.group.WORLD, writable=writable) as feature:
        pipe = fs.DistributedItemSampler(fs.ItemSet(SEEDS), 10, shuffle=True, seed=0)
        pipe = pipe.sample_neighbor(world.graph(), world.FANOUTS)
        loader = fs.DataLoader(pipe.fetch_feature(fs.FeatureStore({"feat": feature}), ["feat"]))
        assert world.check(loader) == world.check(loader) == 20
        is_packed = feature._cache.table_cache.capacity.reads_packed
        dist.barrier()
    return is_packed


@pytest.mark.parametrize("writable", [False, True])
def test_a_reader_group_uses_the_copy_unless_its_ranks_may_write(path, four_ranks, writable):
    assert four_ranks.run(train_in_a_group, path, writable) == [not writable] * 4


def test_the_command_packs_what_plan_says_would_gain(tmp_path, capsys):
    graph = files.toy(nodes=30_000, edges=300_000, width=64)
    graph.edges[:, 0] = graph.nodes * np.random.default_rng(0).random(len(graph.edges)) ** 8
    graph.edges[:, 0] = np.random.default_rng(0).permutation(graph.nodes)[graph.edges[:, 0]]
    folder = files.write_ondisk(tmp_path / "toy", graph)
    options = [str(folder), "--fanouts", "5", "5", "--batch-size", "32"]
    assert main(["plan", *options, "--budgets", "800kB"]) == 0
    heads, row = (line.split("  ") for line in capsys.readouterr().out.splitlines()[-2:])
    times = [float(cell.removesuffix(" s")) for cell in list(filter(None, row))[1:]]
    times = dict(zip([head.strip() for head in heads if head][1:], times, strict=True))
    assert times["as stored"] > times["packed"] > times["16 bits, packed"] >= times["int8, packed"]

    assert main(["pack", *options]) == 0
    (copy,) = copies(folder)
    assert str(copy) in capsys.readouterr().out
    feature = fs.open_dataset(folder, cpu_cache="1MB").feature["feat"]
    assert_same(feature.read(), fs.open_dataset(folder).feature["feat"].read())
    assert uses_a_copy(feature)
