"""Our side of the inference suite runs at toy size, and checks the rows that it times."""

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("torch_geometric")


@pytest.mark.parametrize("share", [None, 0.8])
def test_inference_and_requests_are_timed(share):
    from bench.contenders import inference

    passes = inference.infer_ours(0.002, share)["passes over the input"]
    assert passes == 0 if share is None else passes > 2
    assert inference.serve_ours(0.002, share)["rows"] > 10
