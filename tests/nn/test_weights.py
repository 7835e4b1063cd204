"""What other code finds in a packed module's `weight`: the values, or a refusal that names the way."""

import copy
import io
import pickle

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from tiny import assert_fused, error, result
from torch import nn
from torch.nn.utils import parametrizations, prune

from ipex_lowbit import AutoModelForCausalLM, FallbackWarning, dequantize, explain, optimize_model
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.matrix import PackedMatrix

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def up(model):
    return model.model.layers[0].mlp.up_proj


@pytest.fixture
def grid():
    """Weights that sym_int8 holds exactly, and a packed linear of them."""
    values = torch.randint(-126, 127, (48, 64)).float().index_fill(1, torch.tensor([0, 32]), 127) / 64
    linear = nn.Linear(64, 48, False)
    linear.weight.data = values.clone()
    return values, optimize_model(linear, "sym_int8")


READS = {
    "arithmetic": lambda w: 2 * w + 1,
    "casts": lambda w: w.half().double().clone(),
    "slices": lambda w: w[3:9, ::2],
    "a row": lambda w: w[-2],
    "formatting": lambda w: torch.tensor(float(f"{w[1, 2]:.6f}")),
    "reshapes": lambda w: w.T.reshape(-1),
    "expands": lambda w: w[None].expand(2, -1, -1).reshape(-1),
    "reductions": lambda w: w.abs().amax(1),
    "joins": lambda w: torch.cat([w, w.data]),
    "lists": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "dlpack": torch.from_dlpack,
    "a copy into": lambda w: torch.empty(48, 64).copy_(w),
    "a new parameter": lambda w: nn.Parameter(w.data) * 1,
    "a pickled view": lambda w: pickle.loads(pickle.dumps(w[2])),
    "its own product": lambda w: w @ w.T,
    "a lookup": lambda w: F.embedding(torch.tensor([47, 0]), w),
}


@MODES
@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_values(read, mode, grid):
    values, linear = grid
    with mode():
        assert torch.equal(READS[read](linear.weight), READS[read](values))


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.normal_(),
    "a row": lambda w: w.data[0].zero_(),
    "by index": lambda w: w.__setitem__((3, slice(4)), 1.0),
    "a transpose": lambda w: w.T.add_(1),
    "flattened": lambda w: w.flatten().fill_(1),
    "a chunk": lambda w: w.chunk(2)[1].zero_(),
    "an initialiser": nn.init.orthogonal_,
    "as an output": lambda w: torch.add(w, 1, out=w),
    "an optimizer's": lambda w: torch._foreach_mul_([w], 2),
    "a copy": lambda w: w.copy_(torch.ones(48, 64)),
    "after an idle cast": lambda w: w.detach().cpu().float().zero_(),
    "made contiguous": lambda w: w.data.contiguous().zero_(),
    "ravelled": lambda w: w.ravel().zero_(),
    "a function": lambda w: w.apply_(abs),
}


@MODES
@pytest.mark.parametrize("write", WRITES)
def test_editing_in_place_is_refused(write, mode, grid):
    values, linear = grid
    with mode(), pytest.raises(ValueError, match=r"cannot be edited in place.*dequantize\(model\)"):
        WRITES[write](linear.weight)
    assert torch.equal(linear.weight, values)


def test_its_memory_cannot_be_borrowed(grid):
    values, linear = grid
    other = nn.Linear(64, 48)
    with pytest.raises(ValueError, match="Assign its clone"):
        other.weight.data = linear.weight
    other.weight.data = linear.weight.data
    assert torch.equal(other.weight, values)
    other.weight.data.zero_()
    assert torch.equal(linear.weight, values)
    with pytest.raises(ValueError, match="read-only"):
        linear.weight.numpy()[0] = 0


def test_writing_the_same_values_keeps_it_packed(grid):
    values, linear = grid
    linear.weight.copy_(values)
    linear.weight.data = linear.weight.data.contiguous()
    linear.weight.data = linear.weight.data.double()
    assert explain(linear).formats == {"": "sym_int8"} and linear.weight.dtype == torch.float64


def test_matmuls_and_lookups_on_the_weight_decode_nothing(grid, monkeypatch):
    (values, linear), x = grid, torch.randint(-127, 128, (3, 64)).float().index_fill(1, torch.tensor([0, 32]), 127)
    monkeypatch.setattr(PackedMatrix, "dequantized", None)
    for product in (F.linear(x, linear.weight), x @ linear.weight.T, F.linear(x[None], linear.weight.float())[0]):
        assert error(product, x @ values.T) < 1e-6
    assert torch.equal(F.embedding(torch.tensor([5]), linear.weight), values[5:6])
    assert torch.equal(linear.weight[5], values[5])


@pytest.mark.parametrize("family", ["llama", "llama-biased", "siglip"])
def test_counts_and_shapes_are_the_stock_models(family):
    stock, model = tiny.build(family), optimize_model(tiny.build(family))
    assert model.num_parameters() == stock.num_parameters()
    assert [(each.shape, each.dtype) for each in model.parameters()] == [
        (each.shape, each.dtype) for each in stock.parameters()
    ]
    assert model.get_memory_footprint(False) == explain(model).weight_bytes < stock.get_memory_footprint(False) * 0.6


def test_conv1d_keeps_its_orientation():
    stock = transformers.pytorch_utils.Conv1D(40, 40).half().float()
    packed, x = optimize_model(copy.deepcopy(stock), "fp16"), torch.randn(3, 40)
    assert torch.equal(packed.weight, stock.weight) and error(packed(x), stock(x)) < 1e-6


NEW_VALUES = {
    "data": lambda linear: setattr(linear.weight, "data", linear.weight * 2),
    "a state dict": lambda linear: linear.load_state_dict({"weight": linear.weight * 2}),
    "an assigned state dict": lambda linear: linear.load_state_dict({"weight": linear.weight * 2}, assign=True),
}


@pytest.mark.parametrize("how", NEW_VALUES)
def test_new_values_take_effect_and_can_be_packed_again(how, backend, tmp_path):
    (model, stock), given = tiny.exact("llama"), tiny.text()
    result(model, given)
    with pytest.warns(UserWarning, match="held as floats"):
        NEW_VALUES[how](up(model))
    up(stock).weight.mul_(2)
    model.save_pretrained(tmp_path)
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert error(result(each, given), result(stock, given)) < 2e-5
        assert_fused(each, backend)
        assert list(explain(each).left_float) == ["model.layers.0.mlp.up_proj"]
    assert not explain(optimize_model(model, "fp16")).left_float


def test_new_values_can_be_assigned_and_undone_while_a_view_lives(grid):
    values, linear = grid
    before, view = linear.weight.data, linear.weight.T
    with pytest.warns(UserWarning, match="held as floats"):
        linear.weight.data = (2 * view).T
    assert torch.equal(linear.weight, 2 * values) and torch.equal(view, values.T)
    linear.weight.data = before
    assert torch.equal(linear.weight, values)


def test_a_weight_that_is_to_train_becomes_float(grid):
    values, linear = grid
    weight, x = linear.weight, torch.randn(3, 64)
    with pytest.warns(UserWarning, match="held as floats"):
        linear.requires_grad_(True)
    linear(x).sum().backward()
    torch.optim.SGD([weight], 0.5).step()
    torch.testing.assert_close(linear.weight.detach(), values - 0.5 * x.sum(0))


@pytest.mark.parametrize(
    "change", [lambda linear: prune.l1_unstructured(linear, "weight", 0.5), parametrizations.weight_norm]
)
def test_pruning_and_parametrizing_work_and_are_not_saved(change, tmp_path):
    (model, stock), given = tiny.exact("llama"), tiny.text()
    result(model, given)
    for each in (model, stock):
        change(up(each))
    with pytest.warns(FallbackWarning), torch.no_grad():
        assert error(result(model, given), result(stock, given)) < 2e-5
    with pytest.raises(ValueError, match="up_proj is pruned or parametrized"):
        model.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("family", "size"), [("llama", 130), ("llama-biased", 107), ("llama-biased", 96)])
def test_resizing_keeps_the_old_rows_and_the_format(family, size, name, tmp_path):
    model = optimize_model(tiny.build(family), overrides={"lm_head": name, "embed_tokens": name})
    tables = (model.get_input_embeddings, model.get_output_embeddings)
    before, formats, kept = [get().weight.clone() for get in tables], explain(model).formats, min(size, 101)
    model.resize_token_embeddings(size)
    for get, old in zip(tables, before, strict=True):
        assert len(get().weight) == size and torch.equal(get().weight[:kept], old[:kept])
        if size > kept:  # transformers starts new rows at the mean of the old.
            assert error(get().weight[kept:], old.mean(0).expand(size - kept, -1)) < (0.35 if name == "q2_k" else 0.2)
    assert explain(model).formats == formats and (tables[0]().weight is tables[1]().weight) == (family == "llama")
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[3, size - 1]])
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


class Scaled(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return self.gain * (x @ self.weight.to(x.dtype).T + self.bias)


class Marked(nn.Embedding):
    """One id has a vector of its own, as T5Gemma 2's end of an image has."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.mark = nn.Parameter(torch.randn(sizes[1]))

    def forward(self, ids):
        return torch.where(ids[..., None] == 7, self.mark, 3 * super().forward(ids))


class Normalized(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight), self.bias)


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data *= 1 if mode else 2
        return super().train(mode)


def test_a_subclass_is_judged_by_what_it_computes(monkeypatch):
    stock = nn.Sequential(Marked(9, 40), Scaled(40, 40), Normalized(40, 40), Merging(40, 8)).half().float()
    model, ids = optimize_model(copy.deepcopy(stock), "fp16"), torch.arange(9)
    assert list(explain(model).formats) == ["0", "1"] and "does more with its weight" in explain(model).left_float["2"]
    assert list(map(type, dequantize(model))) == list(map(type, stock))
    monkeypatch.setattr(PackedMatrix, "dequantized", None)
    for each in (model, stock):
        each.eval()[1].gain = 5.0
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert error(each(ids), stock(ids)) < 1e-5


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def test_an_exported_program_holds_the_values():
    (model, stock), ids, file = tiny.exact("llama"), tiny.text(2, 5, False)["input_ids"], io.BytesIO()
    torch.export.save(torch.export.export(Logits(model), (ids,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    for each in (program, program.run_decompositions()):
        assert error(each.module()(ids.flip(1)), stock(ids.flip(1)).logits) < 2e-5


@pytest.mark.parametrize("name", ["nf4", "fp8", "rot4", "mxfp4", "q2_k"])
def test_each_kind_of_format_compiles(name):
    x = torch.randn(3, 72)
    linear = optimize_model(nn.Linear(72, 40), name, calibration=[x] if name == "rot4" else None)
    torch.compiler.reset()
    assert error(torch.compile(linear, backend="aot_eager", fullgraph=True)(x), dequantize(linear)(x)) < 1e-6


def test_compiling_leaves_the_model_free_to_move(grid):
    (values, linear), x = grid, torch.randn(3, 64)
    assert error(torch.compile(linear, backend="aot_eager", fullgraph=True)(x), x @ values.T) < 1e-6
    assert error(torch.fx.symbolic_trace(nn.Sequential(linear))(x), x @ values.T) < 0.01
    assert linear.half().weight.dtype == torch.float16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_with_the_way(grid):
    (values, linear), x = grid, torch.randn(3, 64)
    for convert in (torch.jit.script, lambda module: torch.jit.trace(module, x)):
        with pytest.raises(ValueError, match=r"TorchScript.*dequantize"):
            convert(linear)
        assert error(convert(dequantize(linear))(x), x @ values.T) < 1e-6
