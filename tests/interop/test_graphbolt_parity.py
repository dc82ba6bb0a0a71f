"""One script, run on DGL's GraphBolt and on `featstore.graphbolt`."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

import featstore as fs
import featstore.graphbolt as ours
from tests.support import real_graphs

dgl = pytest.importorskip("dgl")
theirs = pytest.importorskip("dgl.graphbolt")
pytestmark = pytest.mark.dgl
SAMPLERS = ["sample_neighbor", "sample_layer_neighbor"]


def typed(value):
    return value if isinstance(value, dict) else {None: value}


def digest(batch):
    """A batch by the graph's ids, but for the order in which new nodes are numbered."""
    layers = []
    for layer in batch.sampled_subgraphs:
        rows, columns = typed(layer.original_row_node_ids), typed(layer.original_column_node_ids)
        found = {kind: sorted(ids.tolist()) for kind, ids in rows.items()}
        for kind, csc in typed(layer.sampled_csc).items():
            src, _, dst = kind.split(":") if kind else [None] * 3
            ends = rows[src][csc.indices], columns[dst].repeat_interleave(csc.indptr.diff())
            ids = typed(layer.original_edge_ids)[kind]
            found["edges", kind] = sorted(zip(*(x.tolist() for x in (*ends, ids)), strict=True))
        layers.append(found)
    if batch.compacted_seeds is not None:
        for kind, pairs in typed(batch.compacted_seeds).items():
            for end, name in enumerate(kind.split(":")[::2] if kind else [None] * 2):
                assert (
                    columns[name][pairs[:, end]].tolist()
                    == typed(batch.seeds)[kind][:, end].tolist()
                )
    return layers


def same(script):
    found = [
        [digest(b) for b, _ in zip(script(gb), range(3), strict=False)] for gb in (ours, theirs)
    ]
    return len(found[0]) == 3 and found[0] == found[1]


@pytest.mark.parametrize("how", SAMPLERS)
@pytest.mark.parametrize("task", [0, 1], ids=["nodes", "links"])
def test_cora(real_data, tmp_path, monkeypatch, how, task):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "derived"))
    # GraphBolt writes into the folder.
    folder = shutil.copytree(
        real_data / "cora-ondisk", tmp_path / "c", copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    np.save(folder / "edges.npy", real_graphs.cora_edges(real_data))  # Text would need pyarrow.
    text = (folder / "metadata.yaml").read_text().replace("edges.csv", "edges.npy")
    (folder / "metadata.yaml").write_text(text.replace("format: csv", "format: numpy"))
    table = torch.from_numpy(np.load(folder / "node-feat.npy"))

    def script(gb):
        dataset = gb.OnDiskDataset(str(folder), include_original_edge_id=True).load()
        pipe = gb.ItemSampler(dataset.tasks[task].train_set, batch_size=32)
        pipe = getattr(pipe, how)(dataset.graph.to("cpu"), [-1, -1])
        if task:
            pipe = pipe.transform(partial(gb.exclude_seed_edges, include_reverse_edges=True))
        for batch in gb.DataLoader(gb.FeatureFetcher(pipe, dataset.feature, ["feat"])):
            assert torch.equal(batch.node_features["feat"], table[batch.node_ids()])
            yield batch

    assert same(script)


@pytest.fixture(scope="module")
def acm(real_data):
    edges, counts = real_graphs.acm(real_data)
    return dgl.heterograph({kind: tuple(pairs) for kind, pairs in edges.items()}, counts)


@pytest.mark.parametrize("fanout", [-1, torch.tensor([-1, -1, 0, -1])], ids=["total", "each"])
@pytest.mark.parametrize("links", [False, True], ids=["nodes", "links"])
@pytest.mark.parametrize("source", ["DGLGraph", "fused"])
def test_acm(acm, fanout, links, source):
    kind, reverse = "author:author_of:paper", "paper:has_author:author"
    pairs = torch.stack(acm.edges(etype="author_of"), 1)

    def script(gb):
        graph = gb.from_dglgraph(acm, include_original_edge_id=True)
        if gb is ours and source == "fused":
            graph = fs.Graph.from_dgl(theirs.from_dglgraph(acm, include_original_edge_id=True))
        seeds = {kind: pairs} if links else {"paper": torch.arange(4019)}
        items = gb.HeteroItemSet({k: gb.ItemSet(v, names="seeds") for k, v in seeds.items()})
        # Given one fanout for all of these relations, DGL 2.3 returns edges that ACM lacks.
        own = fanout if gb is ours else torch.as_tensor(fanout).expand(4).contiguous()
        pipe = gb.NeighborSampler(gb.ItemSampler(items, 5), graph, [own, own])
        if links:
            return pipe.transform(lambda b: gb.exclude_seed_edges(b, True, {kind: reverse}))
        return pipe

    assert same(script)


def test_masks_and_negatives(real_data):
    edges = real_graphs.cora_edges(real_data)
    graph = fs.Graph.from_dgl(dgl.graph(tuple(edges))).relations[None]
    indptr, indices, ids = (torch.tensor(x) for x in (graph.indptr, graph.indices, graph.edge_ids))
    attributes = {"mask": torch.arange(len(ids)) % 3 > 0, ours.ORIGINAL_EDGE_ID: ids}

    def start(gb, seeds):
        graph = gb.fused_csc_sampling_graph(indptr, indices, edge_attributes=attributes)
        return gb.ItemSampler(gb.ItemSet(seeds.int(), names="seeds"), 9), graph

    assert same(lambda gb: gb.NeighborSampler(*start(gb, torch.arange(99)), [-1], prob_name="mask"))
    a, b = (next(iter(gb.UniformNegativeSampler(*start(gb, edges.T), 3))) for gb in (ours, theirs))
    torch.testing.assert_close((a.labels, a.indexes), (b.labels, b.indexes))
    assert a.seeds[:, 0].tolist() == b.seeds[:, 0].tolist()


def test_labor_reaches_as_many_nodes_as_graphbolts(real_data):
    whole = dgl.graph(tuple(real_graphs.cora_edges(real_data)))

    def mean_nodes(gb, how):
        gb.seed(0), torch.manual_seed(0)
        start = gb.ItemSampler(gb.ItemSet(torch.arange(1000), names="seeds"), 1000)
        pipe = getattr(start, how)(gb.from_dglgraph(whole, is_homogeneous=True), [2])
        return np.mean([len(batch.input_nodes) for _ in range(100) for batch in pipe])

    labor = mean_nodes(ours, SAMPLERS[1])
    assert labor == pytest.approx(mean_nodes(theirs, SAMPLERS[1]), rel=0.005)
    assert labor < 0.99 * mean_nodes(ours, SAMPLERS[0])


def typed_dgl_graph():
    pairs = torch.randint(9, (3, 2, 40), generator=torch.Generator().manual_seed(0))
    kinds = ("b", "y", "a"), ("a", "x", "b"), ("a", "z", "a")
    return dgl.heterograph(dict(zip(kinds, map(tuple, pairs), strict=True)), {"a": 9, "b": 9})


def test_the_graphs_arrays_and_in_subgraph():
    def shown(gb):
        graph = gb.from_dglgraph(typed_dgl_graph(), include_original_edge_id=True)
        arrays = [graph.csc_indptr, graph.indices, graph.node_type_offset, graph.type_per_edge]
        layer = graph.in_subgraph({"a": torch.tensor([4, 1]), "b": torch.tensor([8])})
        for kind, csc in sorted(layer.sampled_csc.items()):
            arrays += [csc.indptr, csc.indices, layer.original_edge_ids[kind]]
        return [x.tolist() for x in (*arrays, graph.edge_attributes[gb.ORIGINAL_EDGE_ID])]

    assert shown(ours) == shown(theirs)


def test_dependent_batches_reach_about_as_many_nodes_as_graphbolts():
    star = dgl.graph((torch.arange(20_000), torch.zeros(20_000).long()))

    def reached(gb, batches):
        torch.manual_seed(0)
        start = gb.ItemSampler(gb.ItemSet(torch.zeros(batches).long(), names="seeds"), 1)
        graph = gb.from_dglgraph(star, is_homogeneous=True)
        pipe = start.sample_layer_neighbor(graph, [2000], batch_dependency=8)
        return len(torch.cat([batch.input_nodes for batch in pipe]).unique())

    for batches in (2, 8, 32):
        assert 0.75 < reached(ours, batches) / reached(theirs, batches) < 1.05


class MaskedDataset(dgl.data.DGLDataset):
    def __init__(self, folder):
        super().__init__("masked", raw_dir=folder, save_dir=folder)

    def process(self):
        self.graph = dgl.graph(([3, 0, 1, 2], [0, 2, 1, 0]))
        self.graph.ndata.update({"feat": torch.eye(4), "label": torch.tensor([2, 0, 1, 0])})
        self.graph.edata["w"] = torch.arange(4.0)
        for name, part in (("train", 0), ("val", 1), ("test", 2)):
            self.graph.ndata[f"{name}_mask"] = torch.arange(4) % 3 == part

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.graph


class TypedOgbDataset:
    name, num_classes = "typed", 9

    def __len__(self):
        return 1

    def __getitem__(self, index):
        graph = typed_dgl_graph()
        graph.nodes["a"].data["year"] = graph.nodes["b"].data["year"] = torch.arange(9)
        return graph, {"a": torch.arange(9).flip(0)[:, None]}

    def get_idx_split(self):
        return {n: {"a": torch.tensor([i, 5])} for i, n in enumerate(("train", "valid", "test"))}


@pytest.mark.parametrize("is_typed", [False, True])
def test_legacy_datasets(tmp_path, monkeypatch, is_typed):
    monkeypatch.setenv("DGL_DOWNLOAD_DIR", str(tmp_path))

    def shown(gb):
        data = gb.LegacyDataset(TypedOgbDataset() if is_typed else MaskedDataset(str(tmp_path)))
        (task,) = data.tasks
        sets = task.train_set, task.validation_set, task.test_set, data.all_nodes_set
        features = {tuple(key): data.feature.read(*key) for key in data.feature.keys()}  # noqa: SIM118
        return task.metadata, ([items[:] for items in sets], features, data.graph.indices.long())

    (our_metadata, our_tensors), (metadata, tensors) = shown(ours), shown(theirs)
    assert our_metadata == metadata
    torch.testing.assert_close(our_tensors, tensors)
