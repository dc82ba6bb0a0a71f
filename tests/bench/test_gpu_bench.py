import json

import pytest
import torch

from bench.gpu.__main__ import PARTS, main


@pytest.mark.slow
def test_the_toy_run_goes_through_every_part_and_claims_nothing(tmp_path, capsys):
    pytest.importorskip("triton")
    out = tmp_path / "toy.json"

    assert main(["--toy", "--out", str(out)]) == 0

    result = json.loads(out.read_text())
    assert result["card"] is None
    assert result["label"].startswith("NOT A GPU RESULT")
    assert capsys.readouterr().out.rstrip().endswith(result["label"])
    parts = result["suites"]
    assert list(parts) == list(PARTS)
    assert "skipped" in parts.pop("tests")["notes"][0]
    assert all(part["tables"] and not part["targets"] for part in parts.values())
    ours, *others = parts["training"]["tables"][0]["rows"]
    assert [row["loss"] for row in others] == pytest.approx([ours["loss"]] * 3, rel=1e-5)
    assert min(ours["gpu hits"], ours["cpu hits"]) > 0


def test_when_time_is_up_every_part_is_still_accounted_for(tmp_path):
    out = tmp_path / "toy.json"
    assert main(["--toy", "--minutes", "0", "--out", str(out)]) == 1
    parts = json.loads(out.read_text())["suites"]
    assert list(parts) == list(PARTS)
    assert all("the time was up" in part["failures"][0] for part in parts.values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_points_to_the_toy_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path / "gpu.json")])
    assert "no CUDA card; --toy" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.json"))
