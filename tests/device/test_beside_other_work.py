"""featstore beside a graph capture, a fork, and streams that are far behind."""

import pytest
import torch

import featstore as fs
from featstore.runtime.devices import open_gpu
from tests.pipeline import world
from tests.support.processes import run_child
from tests.support.tables import assert_same, random_ids, random_table, stored
from tests.support.threads import forks_beside_threads

TABLE = random_table((200, 16))


@pytest.mark.parametrize("graph_memory", ["cpu", "pinned"])
def test_a_loaders_threads_go_on_while_training_captures_a_graph(cuda, tmp_path, graph_memory):
    store = world.make_store(tmp_path, gpu_cache=20_000)
    pipe = world.sampler(world.COMMUNITY[:30]).sample_neighbor(world.graph().to(graph_memory), [2])
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]).copy_to("cuda"))
    cuda.thread.capture_mode, cuda.is_capturing = 2, True  # Only this thread is exempt.
    assert world.check(loader) == 3


@forks_beside_threads
def test_a_forked_child_frees_nothing_of_the_cards(cuda, tmp_path):
    """Freeing takes the allocator's lock, which a thread of the parent may have held."""
    feature = fs.Feature(stored(TABLE, tmp_path), 4000, 4000)
    feature.read(torch.arange(9).cuda())
    torch.cuda.synchronize()

    def read_on_the_host():
        assert_same(feature.read([3]), TABLE[[3]])
        assert not cuda.released

    run_child("fork", read_on_the_host)


def test_an_embedding_is_filled_only_once_its_block_is_free(cuda):
    device = open_gpu(0)
    device.launch(torch.cuda._sleep, 1)
    on_card, on_host = (fs.Embedding(50, 8, None, seed=1, device=name) for name in ("cuda", "cpu"))
    assert on_card.stats().gpu.memory_bytes
    assert_same(on_card(torch.arange(50)), on_host(torch.arange(50)))


@pytest.mark.parametrize("ids_on", ["cpu", "cuda"])
def test_small_copies_leave_from_page_locked_memory(cuda, tmp_path, ids_on):
    """A copy from pageable memory may block until the stream has caught up."""
    feature = fs.Feature([stored(TABLE, tmp_path), TABLE.clone()], 4000, 4000, "cuda")
    ids, layer = random_ids(400, 60).to(ids_on), (torch.tensor([0, 2]), torch.tensor([5, 9]))
    feature.read([0])
    cuda.reset_counts()
    feature.read(ids)
    feature.aggregate(ids, *layer)
    assert cuda.counts["uploads"]
    assert not cuda.counts["pageable copies"]
