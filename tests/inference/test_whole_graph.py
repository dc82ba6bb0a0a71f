"""`fs.infer` gives what the forward pass on the whole graph gives, or refuses the layer."""

import os

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.processes import run_python

NODES, WIDTH = 3000, 48
RANDOM = np.random.default_rng(0)
# It has loops, repeated edges, a hub, and nodes with no edge in.
EDGES = torch.from_numpy(RANDOM.integers(NODES - 50, size=(2, 15_000)))
EDGES[1, :1500], EDGES[:, -60:] = 7, torch.arange(20).repeat(3)
X = torch.from_numpy(RANDOM.standard_normal((NODES, WIDTH), np.float32))
GRAPH = fs.Graph.from_edges(*EDGES, NODES)
COUNTS = {"user": 700, "item": 400}
RELATIONS = {
    (src, name, dst): torch.from_numpy(RANDOM.integers([COUNTS[src], COUNTS[dst]], size=(n, 2)).T)
    for src, name, dst, n in [
        ("user", "follows", "user", 2000),
        ("user", "buys", "item", 900),
        ("item", "sold", "user", 5),
    ]
}
TYPED = fs.Graph.from_edges({":".join(k): (*e,) for k, e in RELATIONS.items()}, num_nodes=COUNTS)
TYPED_X = {"user": X[:700].clone(), "item": X[700:1100].clone()}


@pytest.fixture
def pyg():
    torch.manual_seed(0)
    return pytest.importorskip("torch_geometric.nn")


def infer(layers, *arguments, **options):
    return fs.infer(layers, *(arguments or (GRAPH, X)), progress=False, **options)


def randomised(layer):
    """Biases start at zero, and would hide a mistake."""
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def check(result, expected):
    is_typed = isinstance(result, dict)
    rows = {kind: own.read() for kind, own in result.items()} if is_typed else result.read()
    torch.testing.assert_close(rows, expected, rtol=1e-4, atol=1e-3)


def subclass(layer, **methods):
    """PyG 2.5 looks for the names in a layer's annotations in its class's module."""
    return type(f"Own{layer.__name__}", (layer,), {"__module__": layer.__module__, **methods})


def message(self, x_j):
    return x_j.square()


def hooked(pyg):
    """The hook changes only the hub, which no trial on a small graph would show."""
    conv = pyg.SAGEConv(WIDTH, 8, aggr="sum")
    conv.register_aggregate_forward_hook(lambda module, inputs, out: out.clamp(-30, 30))
    return conv


PYG_LAYERS = {
    "sage": lambda nn: nn.SAGEConv(WIDTH, 8),
    "sage sum": lambda nn: nn.SAGEConv(WIDTH, 8, "sum", normalize=True, root_weight=False),
    "sage max": lambda nn: nn.SAGEConv(WIDTH, 8, "max"),
    "sage mean and max": lambda nn: nn.SAGEConv(WIDTH, 8, ["mean", "max"]),
    "sage project": lambda nn: nn.SAGEConv(WIDTH, 8, project=True),
    "subclass": lambda nn: subclass(nn.SAGEConv, message=message)(WIDTH, 8),
    "hook": hooked,
    "graph": lambda nn: nn.GraphConv(WIDTH, 8),
    "gin": lambda nn: nn.GINConv(nn.MLP([WIDTH, 8, 8]), train_eps=True),
    "gcn": lambda nn: nn.GCNConv(WIDTH, 8),
    "gcn without loops": lambda nn: nn.GCNConv(WIDTH, 8, add_self_loops=False, cached=True),
    "gcn unnormalised": lambda nn: nn.GCNConv(WIDTH, 8, normalize=False),
    "gcn that widens": lambda nn: nn.GCNConv(WIDTH, 64),
    "gat": lambda nn: nn.GATConv(WIDTH, 4, heads=2, dropout=0.5),
    "gat without loops": lambda nn: nn.GATConv((WIDTH, WIDTH), 4, 2, add_self_loops=False),
}


@pytest.mark.parametrize("name", PYG_LAYERS)
def test_a_pyg_layer_gives_its_forward_pass(pyg, name):
    conv = randomised(PYG_LAYERS[name](pyg))
    expected = conv.eval()(X, EDGES)
    check(infer([conv.train()], cpu_cache="1MiB"), expected)
    assert conv.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_from_disk_leaves_only_its_result(pyg, tmp_path, dtype):
    np.save(tmp_path / "x.npy", X.half())
    first, norm = torch.nn.Linear(WIDTH, 64).to(dtype), torch.nn.BatchNorm1d(32).to(dtype)
    sage, gat = pyg.SAGEConv(64, 32).to(dtype), subclass(pyg.GATConv)(32, 4).to(dtype)
    layers = [first, sage, norm, torch.relu, torch.nn.Dropout(), gat]
    result = infer(layers, GRAPH, tmp_path / "x.npy", tmp_path / "out.npy", cpu_cache="1MiB")

    expected = gat(norm.eval()(sage(first(X.half().to(dtype)), EDGES)).relu(), EDGES)
    check(result, expected)
    check(fs.Feature(np.load(tmp_path / "out.npy")), expected)
    assert {file.name for file in tmp_path.iterdir()} == {"x.npy", "out.npy"}


@pytest.mark.parametrize(
    ("memory", "outputs", "passes"), [("1.5MiB", 80, 2), ("8MiB", 80, 1), ("1.5MiB", 8, 1)]
)
def test_sums_pass_over_the_file_once_for_each_block_that_fits(
    pyg, tmp_path, memory, outputs, passes
):
    x = X.repeat(1, 3)
    np.save(tmp_path / "x.npy", x)
    feature, conv = fs.Feature(tmp_path / "x.npy", cpu_cache=0), pyg.SAGEConv(3 * WIDTH, outputs)
    check(infer([conv], GRAPH, feature, cpu_cache=memory), conv(x, EDGES))
    # One more pass reads the nodes' own rows.
    assert round(feature.stats().rows_requested / NODES) == passes + 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {}),
        ("GATConv", {"concat": False, "add_self_loops": False}),
        ("GATv2Conv", {"negative_slope": 0.4}),
        ("TransformerConv", {"beta": True}),
        ("TransformerConv", {"concat": False, "root_weight": False}),
    ],
)
def test_attention_passes_over_the_rows_and_takes_any_logits(pyg, name, options):
    """A wrong sum form would fail its trial and go batch by batch, so the reads are counted."""
    conv = randomised(getattr(pyg, name)(WIDTH, 4, 3, **options)).double()
    edges, feature = EDGES.repeat(1, 10), fs.Feature(x := 300 * X.double())
    result = infer([conv], fs.Graph.from_edges(*edges, NODES), feature, cpu_cache="8MiB")
    check(result, conv(x, edges))
    assert round(feature.stats().rows_requested / NODES) == 3


def test_typed_attention(pyg):
    convs = {k: pyg.GATConv((WIDTH, WIDTH), 4, 2, add_self_loops=k[0] == k[2]) for k in RELATIONS}
    conv = randomised(pyg.HeteroConv(convs))
    check(infer([conv], TYPED, TYPED_X), conv(TYPED_X, RELATIONS))


@pytest.mark.parametrize("nodes", [0, 5])
def test_a_graph_with_no_edges(pyg, tmp_path, nodes):
    edges, x, sage, gat = EDGES[:, :0], X[:nodes], pyg.SAGEConv(WIDTH, 8), pyg.GATConv(8, 2)
    result = infer([sage, gat], fs.Graph.from_edges(*edges, nodes), x, tmp_path / "out.npy")
    check(result, gat(sage(x, edges), edges))


def test_a_function_with_optional_edges_gets_them_and_keeps_float64():
    def layer(x, edge_index=None):
        return x if edge_index is None else x.index_add(0, edge_index[1], x[edge_index[0]])

    check(infer([layer], GRAPH, X.double()), layer(X.double(), EDGES))


def test_several_threads_share_a_block(pyg):
    edges, conv = EDGES.repeat(1, 10), pyg.SAGEConv(WIDTH, 8)
    check(infer([conv], fs.Graph.from_edges(*edges, NODES), X), conv(X, edges))


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: [nn.APPNP(K=2, alpha=0.5)],
        lambda nn: [nn.SGConv(WIDTH, 8), lambda rows: rows > 3],
        lambda nn: [subclass(nn.GCNConv)(WIDTH, 8)],
        lambda nn: [nn.SAGEConv(WIDTH, 8, flow="target_to_source")],
        lambda nn: [nn.SAGEConv(WIDTH, 8), nn.LayerNorm(8)],
        lambda nn: [nn.GINConv(nn.GraphNorm(WIDTH))],
        lambda nn: [nn.GraphSAGE(WIDTH, 8, num_layers=2)],
        lambda nn: [torch.nn.functional.dropout],
    ],
)
def test_a_layer_that_looks_further_is_refused(pyg, tmp_path, make):
    with pytest.raises(ValueError, match="cannot run on a part of the graph"):
        infer(make(pyg), GRAPH, X, tmp_path / "out.npy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_typed_pyg_layers(pyg, tmp_path, aggr):
    first, second = (
        pyg.HeteroConv({kind: pyg.SAGEConv(size, 8, aggr) for kind in RELATIONS}, "cat")
        for size in (WIDTH, (-1, -1))
    )
    hidden = {kind: rows.relu() for kind, rows in first(TYPED_X, RELATIONS).items()}
    expected = second(hidden, RELATIONS)
    check(infer([first, torch.relu, second], TYPED, TYPED_X, tmp_path / "out"), expected)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"user.npy", "item.npy"}


@pytest.mark.dgl
@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(
    "name", ["mean", "pool", "gcn", "both", "left", "right", "none", "sum", "max", "gat"]
)
def test_a_dgl_layer_gives_its_forward_pass(name, is_typed):
    dgl = pytest.importorskip("dgl")
    torch.manual_seed(0)

    def make():
        if name in ("mean", "pool", "gcn"):
            return dgl.nn.SAGEConv(WIDTH, 8, name, feat_drop=0.5, activation=torch.tanh)
        if name in ("sum", "max"):
            return dgl.nn.GINConv(torch.nn.Linear(WIDTH, 8), name, 0.3)
        if name == "gat":
            return dgl.nn.GATConv(WIDTH, 4, 2, allow_zero_in_degree=True)
        return dgl.nn.GraphConv(WIDTH, 8, name, allow_zero_in_degree=True)

    if is_typed:
        conv = dgl.nn.HeteroGraphConv({kind[1]: make() for kind in RELATIONS}, "stack")
        whole, ours = dgl.heterograph({k: (*e,) for k, e in RELATIONS.items()}, COUNTS), TYPED
    else:
        conv, whole, ours = make(), dgl.graph((*EDGES,), num_nodes=NODES), GRAPH
    x = TYPED_X if is_typed else X
    check(infer([randomised(conv)], ours, x, cpu_cache="1MiB"), conv.eval()(whole, x))


@pytest.mark.dgl
@pytest.mark.parametrize("outputs", [4, WIDTH // 2])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_dgl_attention_passes_over_the_rows(name, outputs):
    dgl = pytest.importorskip("dgl")
    torch.manual_seed(0)
    options = {"residual": True, "activation": torch.tanh, "allow_zero_in_degree": True}
    conv, feature = randomised(getattr(dgl.nn, name)(WIDTH, outputs, 2, **options)), fs.Feature(X)
    check(infer([conv], GRAPH, feature), conv(dgl.graph((*EDGES,), num_nodes=NODES), X))
    assert round(feature.stats().rows_requested / NODES) == 3


@pytest.mark.dgl
def test_dgl_attention_takes_rows_that_are_matrices():
    dgl = pytest.importorskip("dgl")
    conv, x = dgl.nn.GATConv(WIDTH // 3, 4, 2, allow_zero_in_degree=True), X.view(NODES, 3, -1)
    check(infer([conv], GRAPH, x), conv(dgl.graph((*EDGES,), num_nodes=NODES), x))


def test_an_earlier_result_is_replaced_only_on_request_and_on_success(tmp_path):
    def failing(rows):
        if len(rows) > 100:
            raise KeyboardInterrupt
        return rows

    path = tmp_path / "out.npy"
    infer([torch.relu], GRAPH, X, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        infer([torch.tanh], GRAPH, X, path)
    with pytest.raises(KeyboardInterrupt):
        infer([failing], GRAPH, X, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    check(fs.Feature(path), X.relu())
    check(infer([torch.tanh], GRAPH, X, path, overwrite=True), X.tanh())


def test_a_typed_result_is_replaced_whole_and_spares_other_files(tmp_path, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    path = tmp_path / "out"
    infer([torch.relu], TYPED, TYPED_X, path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        with pytest.raises(KeyboardInterrupt):
            infer([torch.tanh], TYPED, TYPED_X, path, overwrite=True)
    for kind, rows in TYPED_X.items():
        check(fs.Feature(path / f"{kind}.npy"), rows.relu())

    infer([torch.tanh], TYPED, {"user": TYPED_X["user"]}, path, overwrite=True)
    assert list(path.iterdir()) == [path / "user.npy"]
    for taken in (tmp_path, path / "user.npy"):
        with pytest.raises(FileExistsError, match="folder"):
            infer([torch.tanh], TYPED, TYPED_X, taken, overwrite=True)
    check(fs.Feature(path / "user.npy"), TYPED_X["user"].tanh())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(WIDTH)

    def layer(self, x, edge_index):
        return self.norm(x.index_add(0, edge_index[1], x[edge_index[0]]))


def test_a_method_runs_on_a_copy_of_its_module():
    model = Model().double()
    result = infer([model.layer])
    assert model.training
    check(result, model.eval().layer(X.double(), EDGES))


def test_the_trial_leaves_a_functions_batch_norm_alone():
    model = Model()
    with pytest.raises(ValueError, match="batch norm in training mode"):
        infer([lambda rows: model.norm(rows)])
    assert not model.norm.running_mean.any()
    model.eval()
    check(infer([lambda rows: model.norm(rows)]), model.norm(X))


@pytest.mark.parametrize("name", ["sage", "gat", "linear", "norm"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_lazy_layer_is_refused_until_it_has_weights(pyg, name, is_wrapped):
    make, edges = {
        "sage": (lambda: pyg.SAGEConv(-1, 4), [EDGES]),
        "gat": (lambda: pyg.GATConv(-1, 4), [EDGES]),
        "linear": (lambda: torch.nn.LazyLinear(4), []),
        "norm": (lambda: torch.nn.LazyBatchNorm1d(affine=False), []),
    }[name]
    layer, trained = make().eval(), make().eval()
    wrapped = (lambda x, edge_index: layer(x, edge_index)) if edges else (lambda x: layer(x))
    with pytest.raises(ValueError, match="uninitialized"):
        infer([wrapped if is_wrapped else layer])
    assert any(map(torch.nn.parameter.is_lazy, [*layer.parameters(), *layer.buffers()]))
    expected = trained(X, *edges)
    layer.load_state_dict(trained.state_dict())
    check(infer([wrapped if is_wrapped else layer]), expected)


def test_a_lazy_layer_that_is_never_called_does_no_harm():
    layer = torch.nn.Linear(WIDTH, 4)
    layer.unused = torch.nn.LazyLinear(4)
    check(infer([layer]), layer(X))


@pytest.mark.parametrize("name", ["sage", "sage max", "gcn without loops", "gat without loops"])
def test_layers_run_on_a_gpu(pyg, gpu, tmp_path, name):
    def on_gpu(rows):
        places.add(rows.device.type)
        return rows

    conv, places = randomised(PYG_LAYERS[name](pyg)).eval(), set()
    result = infer([conv, on_gpu], GRAPH, X, tmp_path / "out.npy", device=gpu)
    check(result, expected := conv(X, EDGES))
    assert "cuda" in places

    places.clear()
    check(infer([conv.to(gpu), on_gpu], GRAPH, fs.Feature(X, device=gpu)), expected)
    assert "cuda" in places


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([torch.relu], GRAPH, X[1:]), "2999 rows, but the graph has 3000 nodes"),
        (([torch.relu], TYPED, X), "a dict of them by node type"),
        (([], GRAPH, X), "layers is empty"),
        (([torch.nn.Linear(5, 5)], GRAPH, X), r"Linear failed .* shape \(48,\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        infer(*arguments)


def test_the_bar_counts_the_nodes(capsys):
    fs.infer([torch.relu], GRAPH, X)
    assert f"{NODES}/{NODES}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_memory_follows_the_budget_and_not_the_table(pyg, tmp_path, aggr):
    script = f"""
        import numpy as np, torch, featstore as fs
        from torch_geometric.nn import SAGEConv

        def run(nodes):
            path = "{tmp_path}/x.npy"
            fs.Feature.create(path, (nodes, 512), torch.float32, overwrite=True).close()
            edges = np.random.default_rng(0).integers(nodes, size=(2, nodes // 2))
            graph, monitor = fs.Graph.from_edges(*edges, nodes), fs.MemoryMonitor()
            monitor.reset_peaks()
            before = monitor.aggregate()["memory/current_host_mem"]
            layers = [SAGEConv(512, 64, "{aggr}"), SAGEConv(64, 8, "{aggr}")]
            fs.infer(layers, graph, path, f"{tmp_path}/{{nodes}}.npy", cpu_cache=64e6)
            print("\\n", monitor.aggregate()["memory/peak_host_mem"] - before)

        run(100)  # This loads the kernels.
        run(100_000)
    """
    # The table has 205 MB. The slack is for new threads, and for what malloc keeps.
    grown = float(run_python(script).split()[-1])
    assert grown < 1.25 * 0.064
