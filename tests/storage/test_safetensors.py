"""Rows that start part-way through a file: safetensors, and `RawFile` with an offset."""

import json
import pickle

import pytest
import torch

import featstore as fs

TABLE = torch.arange(3000 * 5, dtype=torch.float32).reshape(3000, 5)
IDS = torch.tensor([2999, 0, 17, 17, 1500])
NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.int64: "I64"}


def save(path, **tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data := data + tensor.view(torch.uint8).numpy().tobytes())]
        header[name] = {
            "dtype": NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("cpu_cache", [0, "16MiB"])
@pytest.mark.parametrize("dtype", NAMES)
def test_a_tensor_is_read_in_place_between_others(tmp_path, dtype, cpu_cache):
    table, odd = TABLE.to(dtype), torch.ones(3, dtype=torch.int8)
    path = save(tmp_path / "t.safetensors", before=odd, x=table, after=odd)
    feature = fs.Feature(f"{path}:x", cpu_cache)
    assert torch.equal(feature.read(IDS), table[IDS])
    assert torch.equal(pickle.loads(pickle.dumps(feature)).read(), table)


def test_an_update_leaves_the_other_tensors_alone(tmp_path):
    path = save(tmp_path / "t.safetensors", a=TABLE, b=-TABLE)
    with fs.Feature(f"{path}:a", 0, writable=True) as feature:
        feature.update(torch.zeros(1, 5), torch.tensor([2999]))
    changed = torch.cat([TABLE[:-1], torch.zeros(1, 5)])
    assert path.read_bytes() == save(tmp_path / "u", a=changed, b=-TABLE).read_bytes()


def test_the_formats_own_library_agrees(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    tensors = {str(dtype): TABLE.to(dtype) for dtype in (*NAMES, torch.bool, torch.float16)}
    library.save_file(tensors, path := tmp_path / "t.safetensors")
    for name, table in tensors.items():
        assert torch.equal(fs.Feature(f"{path}:{name}", 0).read(), table)


def test_faults_are_named(tmp_path):
    path = save(tmp_path / "t.safetensors", a=TABLE, b=TABLE)
    whole = path.read_bytes()
    for content, name, message in [
        (whole, "", r"holds \['a', 'b'\]; name one"),
        (whole[:-1], ":b", "cut short"),
        (whole[:30], ":b", "not a whole safetensors file"),
        (b"\xff" * 64, "", "not a whole safetensors file"),
        (whole.replace(b"[3000, 5]", b"[3001, 5]"), ":a", "damaged"),
        (whole.replace(b"F32", b"X32"), ":a", "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fs.Feature(f"{path}{name}")
    assert torch.equal(fs.Feature(save(path, only=TABLE)).read(), TABLE)


@pytest.mark.parametrize("offset", [3, 4096, 70_001])
def test_a_raw_file_may_start_anywhere(tmp_path, offset):
    (path := tmp_path / "rows.bin").write_bytes(b"h" * offset + TABLE.numpy().tobytes())
    for cpu_cache in (0, "16MiB"):
        feature = fs.Feature(fs.RawFile(path, torch.float32, 5, offset), cpu_cache)
        assert (feature.count(), feature.read(IDS).tolist()) == (3000, TABLE[IDS].tolist())
    for wrong, message in ((-20, "no offset"), (10**6, "no offset"), (offset + 1, "whole number")):
        with pytest.raises(ValueError, match=message):
            fs.Feature(fs.RawFile(path, torch.float32, 5, wrong))
