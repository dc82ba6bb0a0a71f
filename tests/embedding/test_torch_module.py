"""What torch's tools do to any module, they do to an `fs.Embedding`, or it refuses."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import featstore as fs
from tests.support.tables import random_ids
from tests.support.training import (
    HAS_SCALER,
    ROWS,
    WIDTH,
    assert_close,
    make,
    rows_of,
    scaler_for_the_cpu,
)

IDS = torch.tensor([1, 2, 2])
needs_a_scaler = pytest.mark.skipif(not HAS_SCALER, reason="this torch's scaler needs a card")


def model_of_ones():
    table = fs.Embedding(4, 2, fs.SparseSGD(0.1))
    table.assign(torch.ones(4, 2))
    head = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(head.weight)
    return torch.nn.Sequential(table, head), table


def first_column(table):
    return pytest.approx(rows_of(table)[:, 0].tolist(), abs=1e-6)


def test_accumulating_with_a_shared_gradient_tensor():
    (_, table), offsets = model_of_ones(), torch.zeros(1, 2, requires_grad=True)
    for row in range(3):
        (table(torch.tensor([[row]])) + offsets.unsqueeze(0)).pow(2).sum().backward()
    table.optimizer.step()
    assert first_column(table) == [0.8, 0.8, 0.8, 1]


@pytest.mark.parametrize("count", [5, 10_001])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_a_gradient_may_be_overwritten_after_backward(count, layout):
    table, expected = fs.Embedding(count, 33, fs.SparseSGD(1), std=0), torch.randn(count, 33)
    gradient = expected.clone() if layout == "plain" else expected.t().contiguous().t()
    table(torch.arange(count)).backward(gradient)
    gradient.zero_()
    table.optimizer.step()
    assert torch.equal(rows_of(table), -expected)


def test_a_parents_calls_reach_it():
    model, table = model_of_ones()
    (model(IDS).sum() * math.nan).backward()
    assert not all(parameter.grad.isfinite().all() for parameter in table.parameters())
    model.zero_grad()
    assert not model.requires_grad_(False)(IDS).requires_grad
    model.requires_grad_()(IDS).sum().backward()
    table.optimizer.step()
    assert first_column(table) == [1, 0.9, 0.8, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_rows_come_back_in_the_models_dtype(dtype):
    model, table = model_of_ones()
    model.to(dtype)(IDS).sum().backward()
    table.optimizer.step()
    assert first_column(model.float()[0]) == [1, 0.9, 0.8, 1]


@pytest.mark.gpu
def test_rows_come_back_on_the_models_device():
    model, table = model_of_ones()
    model.cuda()(IDS).sum().backward()
    table.optimizer.step()
    assert table(IDS).is_cuda
    assert model.cpu()[0](IDS.cuda()).is_cpu
    assert first_column(table) == [1, 0.9, 0.8, 1]


def test_clipping_by_hand_sees_each_row_once():
    model, table = model_of_ones()
    model(IDS).sum().backward()
    assert table.anchor.grad.data.pow(2).sum() == table.anchor.grad.norm() ** 2 == pytest.approx(10)
    table.anchor.grad *= 4
    table.anchor.grad = table.anchor.grad / 2
    table.optimizer.step()
    assert first_column(table) == [1, 0.8, 0.6, 1]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.RMSprop])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_dense_optimizer_may_hold_its_parameter(kind, foreach, with_closure):
    model, table = model_of_ones()
    dense = kind(model.parameters(), lr=0, foreach=foreach)

    def closure():
        model(IDS).sum().backward()

    for _ in range(2):
        dense.step(closure if with_closure else closure())
        dense.zero_grad(set_to_none=not foreach)
        table.optimizer.step()
    assert first_column(table) == [1, 0.8, 0.6, 1]


@pytest.mark.parametrize("zeroing", ["model", "optimizer"])
def test_rows_that_only_a_dense_optimizer_steps_are_an_error(zeroing):
    model, table = model_of_ones()
    dense = torch.optim.Adam(model.parameters())

    def iteration():
        loss = model(IDS).sum()
        (model if zeroing == "model" else dense).zero_grad()
        loss.backward()
        dense.step()

    iteration()
    with pytest.raises(RuntimeError, match=r"not being trained.*embedding\.optimizer\.step\(\)"):
        iteration()
    for _ in range(3):
        iteration()
        table.zero_grad()
    assert first_column(table) == [1] * 4


def test_gradients_that_wait_for_a_step_take_bounded_memory(monkeypatch):
    monkeypatch.setattr("featstore.embedding.gradients._UNSUMMED_BYTES", 4 << 20)
    table = fs.Embedding(1000, 256, fs.SparseSGD(1), std=0)
    for _ in range(100):
        table(torch.arange(1000).repeat(2)).sum().backward()
        assert table.stats().output_bytes < 30 << 20
    table.optimizer.step()
    assert (rows_of(table) == -200).all()


@needs_a_scaler
@pytest.mark.parametrize("factor", [1, math.inf])
def test_a_plain_step_after_the_scalers_dense_step_is_unscaled_or_skipped(factor):
    (model, table), scaler = model_of_ones(), scaler_for_the_cpu()
    scaler.scale(model(IDS).sum() * factor).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=0))
    table.optimizer.step()
    assert first_column(table) == ([1, 0.9, 0.8, 1] if factor == 1 else [1] * 4)


def test_backward_and_grad_go_by_their_inputs():
    model, table = model_of_ones()
    model(IDS).sum().backward(inputs=[model[1].weight])
    torch.autograd.grad(model(IDS).sum(), model[1].weight)
    with pytest.raises(RuntimeError, match="cannot return the gradient"):
        torch.autograd.grad(model(IDS).sum(), list(model.parameters()), allow_unused=True)
    model(IDS).sum().backward(inputs=list(model.parameters()))
    table.optimizer.step()
    assert first_column(table) == [1, 0.9, 0.8, 1]


def test_a_hook_sees_the_whole_gradient_of_a_backward_once():
    (model, table), seen = model_of_ones(), []
    table.anchor.register_hook(lambda gradient: seen.append(gradient[:, 0].tolist()))
    with table.anchor.register_hook(lambda gradient: gradient.clamp(max=3)):
        (model(IDS) + model(IDS)).sum().backward()
    table.optimizer.step()
    assert seen == [[2, 4]]
    assert first_column(table) == [1, 0.8, 0.7, 1]


def test_assigning_to_the_gradients_data_takes_only_its_values():
    model, table = model_of_ones()
    model(IDS).sum().backward()
    table.anchor.grad.data = table.anchor.grad.data.half() * 2
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        table.anchor.grad.data = torch.zeros_like(table.anchor)
    table.anchor.grad.resize_(0)
    table.optimizer.step()
    assert first_column(table) == [1, 0.8, 0.6, 1]


def test_a_batch_whose_dense_step_failed_can_be_dropped():
    model, table = model_of_ones()
    dense = torch.optim.SGD(model.parameters(), lr=0)
    dense.register_step_pre_hook(mock.Mock(side_effect=MemoryError))
    (model(IDS).sum() * math.nan).backward()
    with pytest.raises(MemoryError):
        dense.step()
    model.zero_grad()
    model(IDS).sum().backward()
    table.optimizer.step()
    assert first_column(table) == [1, 0.9, 0.8, 1]


def test_backward_under_fake_tensors_is_refused():
    loss = model_of_ones()[1](IDS).sum()
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="run under"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_whole_training_step_may_be_compiled():
    model, table = model_of_ones()
    if not hasattr(torch._dynamo.config, "nontraceable_tensor_subclasses"):
        pytest.skip("this torch cannot be told to leave the anchor alone")
    dense = torch.optim.SGD(model.parameters(), lr=0)

    @torch.compile(backend="aot_eager")
    def step():
        model.zero_grad()
        model(IDS).sum().backward()
        clip_grad_value_(model.parameters(), 1.5)
        dense.step()
        table.optimizer.step()

    step()
    step()
    assert first_column(table) == [1, 0.8, 0.7, 1]


def test_a_subclass_keeps_its_own_parameters():
    class Scaled(fs.Embedding):
        def __init__(self):
            super().__init__(4, 2, fs.SparseSGD())
            self.scale, self.head = torch.nn.Parameter(torch.randn(1)), torch.nn.Linear(2, 2)

    first, second = Scaled(), Scaled().double()
    second.load_state_dict(first.state_dict())
    assert list(first.state_dict()) == ["weight", "scale", "head.weight", "head.bias"]
    assert torch.equal(second.scale, first.scale.double())
    assert torch.equal(second.head.weight, first.head.weight.double())


def replace_the_parameter(model):
    model[0].anchor = torch.nn.Parameter(torch.empty(0))
    model(IDS)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda m: m[0].optimizer.add_param_group({"params": m[1].bias}), TypeError, "torch.optim"),
        (copy.deepcopy, TypeError, "cannot be copied"),
        (lambda model: copy.deepcopy(model[0].optimizer), TypeError, "cannot be copied"),
        (lambda model: model.share_memory(), RuntimeError, "give it a group"),
        (lambda model: model.to("meta"), ValueError, "not to meta"),
        (lambda m: setattr(m[0].anchor, "grad", torch.ones(0)), RuntimeError, "cannot be replaced"),
        (replace_the_parameter, RuntimeError, "has been replaced"),
    ],
)
def test_what_cannot_work_is_refused(action, error, message):
    with pytest.raises(error, match=message):
        action(model_of_ones()[0])


def wrap_in_ddp(rank):
    def wrap(table):
        return DistributedDataParallel(torch.nn.Sequential(table, torch.nn.Linear(WIDTH, 1)))

    with pytest.raises(RuntimeError, match=r"its own copy.*group=dist\.group\.WORLD"):
        wrap(alone := make("sgd"))
    alone(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="would mix the gradients of different rows"):
        dist.all_reduce(alone.anchor.grad)
    with pytest.raises(ValueError, match="a seed or a group"):
        wrap(fs.Embedding(ROWS, WIDTH, None, seed=rank))
    wrap(fs.Embedding(ROWS, WIDTH, None, seed=0))(IDS).sum().backward()
    with make("sgd", group=dist.group.WORLD) as table:
        ddp = wrap(table)
        for is_training in (False, True, False):
            table.requires_grad_(is_training)
            ddp(IDS).sum().backward()
            table.optimizer.step()
        return table.steps


@pytest.mark.slow
def test_ddp_needs_one_table_for_all_ranks(four_ranks):
    assert four_ranks.run(wrap_in_ddp) == [1] * 4


def clip_and_scale_under_ddp(rank, group_size):
    """In the second step, only one rank's gradient overflows, and only for the rows."""
    results = []
    with make("sgd", group=dist.group.WORLD, read_group_size=group_size) as ours:
        for table in (torch.nn.Embedding.from_pretrained(rows_of(ours), freeze=False), ours):
            torch.manual_seed(0)
            model = torch.nn.Sequential(table, torch.nn.Linear(WIDTH, 1))
            ddp, scaler, norms = DistributedDataParallel(model), scaler_for_the_cpu(), []
            optimizers = [torch.optim.SGD(model.parameters(), lr=0.1)]
            optimizers += [ours.optimizer] if table is ours else []
            for step, ids in enumerate(random_ids(40, (4, 30), rank) * 12):
                factor = math.inf if HAS_SCALER and (step, rank) == (1, 2) else 1

                def spoil(module, inputs, rows, factor=factor):
                    rows.register_hook(lambda gradient: gradient * factor)

                with table.register_forward_hook(spoil):
                    scaler.scale(ddp(ids).square().mean()).backward()
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                norms.append(clip_grad_norm_(model.parameters(), 0.5).nan_to_num(0, 0))
                clip_grad_value_(model.parameters(), 0.003)
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
            results.append([rows_of(table), model[1].weight.detach(), norms, scaler.get_scale()])
        with pytest.raises(RuntimeError, match=r"spread over the ranks.*support sum"):
            ours.anchor.grad.sum()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [1, 2, 4])
def test_ranks_clip_and_scale_as_with_a_dense_embedding(four_ranks, group_size):
    for dense, ours in four_ranks.run(clip_and_scale_under_ddp, group_size):
        assert_close(ours, dense)


def sit_out_after_an_overflow(rank):
    scaler, optimizer = scaler_for_the_cpu(), fs.SparseSGD(4)
    with fs.Embedding(8, 1, optimizer, std=0, group=dist.group.WORLD) as table:
        for loss in (table([0]) * math.inf + table([7]), None if rank else table([1, 6])):
            if loss is not None:
                scaler.scale(loss.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return rows_of(table).flatten().tolist()


@needs_a_scaler
@pytest.mark.slow
def test_ranks_with_no_batch_drop_a_skipped_gradient_too(four_ranks):
    assert four_ranks.run(sit_out_after_an_overflow) == [[0, -1, 0, 0, 0, 0, -1, 0]] * 4
