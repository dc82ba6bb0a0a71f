"""featstore beside a graph capture, a fork, and streams that are far behind."""

import pytest
import torch

import featstore as fs
from featstore.runtime.devices import open_gpu
from tests.pipeline import world
from tests.support.tables import assert_same, random_table

TABLE = random_table((200, 16))


@pytest.mark.parametrize("graph_memory", ["cpu", "pinned"])
def test_a_loaders_threads_go_on_while_training_captures_a_graph(cuda, tmp_path, graph_memory):
    store = world.make_store(tmp_path, gpu_cache=20_000)
    pipe = world.sampler(world.COMMUNITY[:30]).sample_neighbor(world.graph().to(graph_memory), [2])
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]).copy_to("cuda"))
    cuda.thread.capture_mode, cuda.is_capturing = 2, True  # Only this thread is exempt.
    assert world.check(loader) == 3


def test_an_embedding_is_filled_only_once_its_block_is_free(cuda):
    device = open_gpu(0)
    device.launch(torch.cuda._sleep, 1)
    on_card, on_host = (fs.Embedding(50, 8, None, seed=1, device=name) for name in ("cuda", "cpu"))
    assert on_card.stats().gpu.memory_bytes
    assert_same(on_card(torch.arange(50)), on_host(torch.arange(50)))
