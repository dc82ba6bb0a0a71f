"""The host's work on the GPU's path stays within the bounds of the suite `launches`."""

import os
import sys

import numpy as np
import pytest

import featstore as fs
from bench import launches
from featstore.pipeline.stages import Schedule

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter"),
    pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="the checks add work"),
]

# As the suite measures them on 0.2.0.
OLD_READ_CALLS = dict(zip(launches.READS, [615, 619, 1620, 1282], strict=True))
MISSED = pytest.mark.xfail(strict=True, reason="the host manages unranked slots, with three waits")
OLD_TOPOLOGY_BYTES = 1722608


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its profiler resets what threads share")
@pytest.mark.parametrize("name", launches.LOADERS)
def test_a_batch_is_within_its_bounds(name):
    """The suite subtracts two epochs, which depends a little on how often threads wake.

    This holds one epoch to its batches' bounds, plus what it takes to start and end.
    """
    options, bounds = launches.LOADERS[name]
    (epoch,) = launches.count_epochs([launches.SHORT], **options)
    besides = {"Python calls": 8000} if options["on_disk"] else {"Python calls": 1500}
    besides["waits"] = 2 * (options["on_gpu"] and not options["on_disk"])
    for count, most in bounds.items():
        assert 0 < epoch[count] <= launches.SHORT * most + besides.get(count, 0), count


@pytest.mark.parametrize(
    "tiers", [*list(OLD_READ_CALLS)[:-1], pytest.param(list(OLD_READ_CALLS)[-1], marks=MISSED)]
)
def test_a_read_of_the_gpus_ids_waits_once_and_copies_nothing(tiers):
    counts = launches.count_read(tiers)
    assert (counts["waits"], counts["uploads"], counts["downloads"]) == (1, 0, 0)
    assert counts["Python calls"] <= OLD_READ_CALLS[tiers] / 4


def test_topology_goes_in_one_copy_of_half_the_bytes():
    counts = launches.count_topology(128)
    assert (counts["uploads"], counts["launches"], counts["waits"]) == (1, 1, 1)
    assert counts["uploaded bytes"] <= OLD_TOPOLOGY_BYTES / 2


def test_the_tiny_batches_are_grouped_as_those_of_the_usual_size_are(cuda):
    graph = fs.Graph.from_edges([0], [1], 1 << 21)
    for size, fanouts in [(launches.BATCH, launches.FANOUTS), (1024, [15, 10, 5])]:
        pipe = (
            fs.ItemSampler(fs.ItemSet(size), size).copy_to("cuda").sample_neighbor(graph, fanouts)
        )
        sampler = Schedule(pipe.stages).samplers[0].sampler
        assert sampler.batches_together({None: np.arange(size)}) == 8
