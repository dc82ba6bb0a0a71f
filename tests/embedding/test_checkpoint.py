import itertools
import json
import os
import resource
import signal
import zlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.embedding import checkpoint
from tests.support.groups import last_ranks
from tests.support.ranks import run_ranks
from tests.support.training import OPTIMIZERS, ROWS, WIDTH, make, rows_of, train


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "PART_BYTES", 10_000)
    with make("adam") as embedding:
        rows = train(embedding, range(2))
        embedding.save(tmp_path / "saved", extra={"epoch": 7})
    return tmp_path / "saved", rows


@pytest.mark.parametrize(("before", "after"), [("auto", 0), (10_000, "auto")])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, rule, before, after):
    with make(rule, cpu_cache=before) as unbroken, make(rule, seed=1, cpu_cache=after) as resumed:
        unbroken.save(tmp_path / "last")
        train(unbroken, range(5))
        unbroken.optimizer.param_groups[0]["lr"] /= 2
        unbroken.save(tmp_path / "last", extra={"model": torch.ones(2), "epoch": 3})
        assert resumed.load(tmp_path / "last")["epoch"] == 3
        assert torch.equal(train(resumed, range(5, 9)), train(unbroken, range(5, 9)))
    assert len(list((tmp_path / "last").iterdir())) == 2


def test_a_gpu_saves_and_loads(gpu, saved, tmp_path):
    with make("adam", seed=1, device=gpu) as embedding:
        embedding.load(saved[0])
        embedding.save(tmp_path / "again")
    assert torch.equal(fs.Feature(fs.checkpoint_files(tmp_path / "again")).read(), saved[1])


def move_between_teams(rank, folder):
    """Only the first rank has gradients, scaled to undo the averaging, so any team steps alike."""
    teams = [(4, [0, 301, 99, 100]), (2, [499, 1]), (4, [250, 250]), (1, [ROWS]), (4, [ROWS])]
    for turn, (size, partition) in enumerate(teams):
        if group := last_ranks(size):
            options = {"group": group, "partition": partition, "read_group_size": len(partition)}
            with make("adam", seed=turn, **options) as embedding:
                assert not turn or embedding.load(folder) == turn - 1
                if group.rank() == 0:
                    (embedding(torch.arange(turn, ROWS, 3)).square().sum() * size).backward()
                embedding.optimizer.step()
                embedding.save(folder, extra=turn)
                rows = rows_of(embedding)
        dist.barrier()
    return rows


@pytest.mark.slow
def test_a_run_resumes_at_any_world_size_and_partition(four_ranks, tmp_path):
    with make("adam") as unbroken:
        for turn in range(5):
            unbroken(torch.arange(turn, ROWS, 3)).square().sum().backward()
            unbroken.optimizer.step()
        for rows in four_ranks.run(move_between_teams, tmp_path / "last"):
            assert torch.equal(rows, rows_of(unbroken))


def test_version_1_as_documented_loads_for_good(tmp_path):
    """Written from docs/embeddings.md alone. If this fails, users' checkpoints no longer load."""
    (tmp_path / "rows-0123456789abcdef").mkdir()
    parts = []
    for table, first, values in [
        ("weight", 0, [[1, 2]]),
        ("weight", 1, [[3, 4], [5, 6]]),
        ("state", 0, [[[0, 0]], [[15, 3]], [[0, 0]]]),
    ]:
        name = f"rows-0123456789abcdef/{table}-{first:012}.npy"
        np.save(tmp_path / name, np.array(values, "<f4"))
        data = (tmp_path / name).read_bytes()
        part = {"table": table, "file": name, "first_row": first, "rows": len(values)}
        parts.append({**part, "bytes": len(data), "crc32": zlib.crc32(data)})
    settings = {"lr": 4.0, "lr_decay": 0.5, "initial_accumulator_value": 0.0, "eps": 0.0}
    fields = {"format_version": 1, "num_embeddings": 3, "embedding_dim": 2, "steps": 2}
    fields |= {"optimizer": {"rule": "adagrad", "state": ["sum"], "settings": settings}}
    fields |= {"parts": parts}
    fields["crc32"] = zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    (tmp_path / "featstore-embedding.json").write_text(json.dumps(fields))

    embedding = fs.Embedding(3, 2, fs.SparseAdagrad())
    assert embedding.load(tmp_path) is None
    embedding([1]).sum().backward()
    embedding.optimizer.step()
    assert rows_of(embedding).tolist() == [[1, 2], [2.5, 3], [5, 6]]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/state-*", flip_a_bit, "is damaged"),
        ("*/extra.pt", flip_a_bit, "is damaged"),
        ("*/weight-*", lambda path: os.truncate(path, 5000), "is cut short"),
        ("*/weight-*", os.unlink, "is missing"),
        ("*.json", lambda path: os.truncate(path, 100), "is damaged"),
        ("*.json", edit('"steps": 2', '"steps": 3'), "checksum is wrong"),
        ("*.json", edit('"format_version": 1', '"format_version": 2'), "format version 2"),
    ],
)
def test_damage_is_named_and_changes_nothing(saved, pattern, damage, message):
    damage(path := max(saved[0].glob(pattern)))
    with make("adam", seed=1) as embedding:
        before = rows_of(embedding)
        with pytest.raises(fs.CheckpointError, match=f"{path.name}.*{message}"):
            embedding.load(saved[0])
        assert torch.equal(rows_of(embedding), before)


def test_another_shape_or_optimizer_is_refused_but_the_rows_can_be_taken(saved, tmp_path):
    folder, rows = saved
    with pytest.raises(fs.CheckpointError, match=r"shape \(500, 12\)"):
        fs.Embedding(ROWS + 1, WIDTH, None).load(folder)
    with pytest.raises(fs.CheckpointError, match="trained with adam, not sgd"):
        make("sgd").load(folder)
    with pytest.raises(FileNotFoundError, match="not a checkpoint"):
        make("sgd").load(tmp_path)
    frozen, other = fs.Embedding(ROWS, WIDTH, None), make("sgd")
    frozen.load(folder)
    other.assign(fs.checkpoint_files(folder))
    assert torch.equal(rows_of(frozen), rows)
    assert torch.equal(rows_of(other), rows)


def test_a_failed_save_keeps_the_last_checkpoint_and_users_files(saved):
    folder, rows = saved
    (folder / "rows-of-mine").mkdir()
    before = set(folder.iterdir())
    with make("adam", seed=1) as embedding:
        with pytest.raises(TypeError, match="extra must be plain data"):
            embedding.save(folder, extra=itertools.count)
        assert set(folder.iterdir()) == before
        embedding.load(folder)
        assert torch.equal(rows_of(embedding), rows)
        embedding.save(folder)
    assert (folder / "rows-of-mine").exists()


def save_alone(rank, folder):
    with make("sgd", seed=rank) as embedding:
        dist.barrier()
        for _ in range(5):
            embedding.save(folder, extra=rank)


def test_saves_to_one_folder_take_turns(four_ranks, tmp_path):
    """As when every rank saves an embedding that has no group."""
    four_ranks.run(save_alone, tmp_path / "last")
    embedding = make("sgd")
    last = embedding.load(tmp_path / "last")
    assert torch.equal(rows_of(embedding), rows_of(make("sgd", seed=last)))
    assert len(list((tmp_path / "last").iterdir())) == 2


@pytest.mark.parametrize("table", ["weight", "state"])
def test_a_manifest_that_leaves_rows_out_is_refused(saved, table):
    manifest = checkpoint.Manifest.read(saved[0])
    parts = manifest.parts
    parts.remove([part for part in parts if part.table == table][1])
    manifest.publish(saved[0], saved[0].parent)
    with pytest.raises(fs.CheckpointError, match=f"each {table} row once"):
        make("adam").load(saved[0])


def test_a_part_of_another_shape_than_the_manifests_is_refused(saved):
    manifest = checkpoint.Manifest.read(saved[0])
    parts = manifest.parts
    weight, state = (next(p for p in parts if p.table == name) for name in ("weight", "state"))
    parts[parts.index(weight)] = state._replace(table="weight")
    manifest.publish(saved[0], saved[0].parent)
    with pytest.raises(fs.CheckpointError, match="but the manifest says"):
        make("adam").load(saved[0])


def test_a_load_that_has_begun_outlasts_another_jobs_save(saved, monkeypatch):
    (folder, rows), trainer, reader = saved, make("adam", seed=9), make("adam", seed=1)
    fill = reader._rows.fill

    def save_then_fill(filler, **options):
        trainer.save(folder)
        fill(filler, **options)

    monkeypatch.setattr(reader._rows, "fill", save_then_fill)
    reader.load(folder)
    assert torch.equal(rows_of(reader), rows)


@pytest.mark.parametrize("cpu_cache", ["auto", 0])
@pytest.mark.parametrize("width", [1, 33, 128])
def test_parts_of_many_blocks_come_back_exactly(tmp_path, monkeypatch, width, cpu_cache):
    monkeypatch.setattr(checkpoint, "PART_BYTES", 8 * width * 2500)
    monkeypatch.setattr(checkpoint.OwnRows.blocks, "__defaults__", (12 * width * 1100,))
    pair = [fs.Embedding(5003, width, fs.SparseAdam(), cpu_cache=cpu_cache) for _ in range(2)]

    def step(embedding):
        embedding(torch.arange(0, 5003, 3)).sin().sum().backward()
        embedding.optimizer.step()
        return rows_of(embedding)

    step(pair[0])
    pair[0].save(tmp_path / "last")
    pair[1].load(tmp_path / "last")
    assert torch.equal(*map(step, pair))


def die_while_saving(rank, folder, victim, survived_syncs):
    calls = itertools.count()

    def sync_or_die(path):
        if rank == victim and next(calls) == survived_syncs:
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoint.sync_path = sync_or_die
    with make("adam", seed=9, group=dist.group.WORLD) as embedding:
        embedding.save(folder, extra={"epoch": 8})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "survived_syncs", "epoch"),
    [(1, 0, 7), (0, 1, 7), (0, 5, 7), (0, 6, 8)],
    ids=["a writer", "the first rank", "before the rename", "after the rename"],
)
def test_a_kill_during_a_save_leaves_a_whole_checkpoint(saved, victim, survived_syncs, epoch):
    folder, rows = saved
    with pytest.raises(Exception, match=r"SIGKILL|lost contact"):
        run_ranks(die_while_saving, 2, folder, victim, survived_syncs)
    with make("adam", seed=1) as embedding:
        assert embedding.load(folder) == {"epoch": epoch}
        assert torch.equal(
            rows_of(embedding), rows if epoch == 7 else rows_of(make("adam", seed=9))
        )
        embedding.save(folder)
    assert len(list(folder.iterdir())) == 2


def test_wholegraphs_part_files_load(tmp_path):
    table, prefix = torch.randn(ROWS, WIDTH), tmp_path / "run[1]"
    for rank, part in enumerate(table.split([0, 90, *[41] * 10])):
        part.numpy().tofile(f"{prefix}_embedding_tensor_part_{rank}_of_12")
    embedding = make("adam")
    embedding.assign(fs.wholegraph_files(prefix, WIDTH))
    assert torch.equal(rows_of(embedding), table)

    os.unlink(f"{prefix}_embedding_tensor_part_3_of_12")
    with pytest.raises(FileNotFoundError, match="part_3_of_12"):
        embedding.assign(fs.wholegraph_files(prefix, WIDTH))
    table.numpy().tofile(f"{prefix}_embedding_tensor_part_0_of_1")
    with pytest.raises(ValueError, match=r"mixes saves from \[1, 12\] ranks"):
        fs.wholegraph_files(prefix, WIDTH)
    with pytest.raises(FileNotFoundError, match="no files are named"):
        fs.wholegraph_files(tmp_path / "other", WIDTH)


def test_a_full_disk_is_named_and_spares_the_old_checkpoint(saved):
    (folder, rows), limits = saved, resource.getrlimit(resource.RLIMIT_FSIZE)
    with make("adam") as embedding:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"too large.*saved"):
                embedding.save(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        embedding.load(folder)
        assert torch.equal(rows_of(embedding), rows)
