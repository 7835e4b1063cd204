"""Native code reads only memory that its call holds, whatever happens to a module's tensors meanwhile."""

import pytest
import tiny
import torch
from struct_fields import read
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from ipex_lowbit import optimize_model
from ipex_lowbit.backends import cpu
from ipex_lowbit.backends.cpu import library, structs
from ipex_lowbit.backends.step import Segment, Step
from ipex_lowbit.errors import Unsupported
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.kv import LowBitCache
from ipex_lowbit.models import describe
from ipex_lowbit.spec import Stack


def lend_copies(model, monkeypatch):
    """Gives each module tensors that nothing else shares. Returns what swaps their memory, as `.data =` does.

    That in turn returns the addresses of the old memory that is still alive.
    """
    tensors = [each for each in (*model.parameters(), *model.buffers()) if type(each) in cpu.abi.PLAIN]
    for module in model.modules():
        if hasattr(module, "packed"):
            tensors += [packed := module.packed().clone(), *module.matrix.scales.values()]
            monkeypatch.setattr(module, "packed", lambda packed=packed: packed, raising=False)

    def swap():
        old = {each.data_ptr(): StorageWeakRef(each.untyped_storage()) for each in tensors}
        for each in tensors:
            each.data = torch.zeros(1, dtype=each.dtype)
        return {address for address, storage in old.items() if not storage.expired()}

    return swap


def addresses(struct):
    pointers = (".data", "input_scale", "static_scale")
    return {value for name, value in read(struct).items() if name.endswith(pointers)} - {None}


@pytest.mark.parametrize("name", ["sym_int4", "w8a8", None])
@pytest.mark.parametrize("family", ["gemma3", "phi-qk-norm"])
def test_a_stacks_struct_keeps_its_memory(family, name, monkeypatch):
    layer = optimize_model(tiny.build(family), name, optimize_llm=name is None).model.layers[0]
    swap, runner = lend_copies(layer, monkeypatch), cpu.NativeRunner(Stack([describe(layer)]), library.core())
    step = Step([Segment(5)], torch.randn(5, 72))
    expected = runner(step)
    assert len(addresses(runner.struct)) >= 13 and addresses(runner.struct) <= swap()
    assert torch.equal(runner(step), expected)


def test_a_running_step_keeps_its_inputs_and_states(monkeypatch):
    model, native, storages = optimize_model(tiny.build("llama")), library.core().step, []
    given = [torch.randn(1, 5, 72), *torch.randn(2, 1, 5, 32).unbind(), torch.zeros(1, 1, 5, 5)]
    x, cos, sin, mask = given = [each.clone() for each in given]
    cache, layer = LowBitCache(), model.model.layers[0]
    expected = layer(x, position_embeddings=(cos, sin), attention_mask=mask, cache=LowBitCache())

    def swapped_first(*arguments):
        state = cache.layers[0].states[0]
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in (*given, *state.buffers))
        state.take_over(tuple(map(torch.empty_like, state.buffers)), 0)
        for each in given:
            each.data = torch.zeros_like(each)
        assert not any(each.expired() for each in storages)
        return native(*arguments)

    monkeypatch.setattr(library.core(), "step", swapped_first)
    assert torch.equal(layer(x, position_embeddings=(cos, sin), attention_mask=mask, cache=cache), expected)
    assert len(storages) == 6 and all(each.expired() for each in storages)


@pytest.mark.parametrize(
    ("function", "name"), [("linear", "sym_int4"), ("linear", "w8a8"), ("linear", None), ("gather", "sym_int4")]
)
def test_a_single_call_keeps_its_memory(function, name, monkeypatch):
    module = (nn.Linear if function == "linear" else nn.Embedding)(40, 20).requires_grad_(False)
    module = optimize_model(module, name) if name else module
    swap, native, seen = lend_copies(module, monkeypatch), getattr(library.core(), function), []
    run, x = (cpu.linear, torch.randn(3, 40)) if function == "linear" else (cpu.embedding, torch.tensor([3, 39]))
    if function == "gather":
        vars(module).update(bias=None, dtype=torch.float32)  # As in an operand.
    expected = run(module, x)

    def swapped_first(threads, matrix, *arguments):
        seen.append(addresses(matrix))
        assert seen[0] <= swap()
        return native(threads, matrix, *arguments)

    monkeypatch.setattr(library.core(), function, swapped_first)
    assert torch.equal(run(module, x), expected) and seen[0]


def test_a_struct_frees_its_memory_without_the_garbage_collector():
    weight = torch.ones(4, 4)
    storage, matrix = StorageWeakRef(weight.untyped_storage()), structs.dense_matrix(weight, None, (4, 4))
    del weight
    assert not storage.expired()
    del matrix
    assert storage.expired()


def test_tensors_that_changed_after_the_description_are_refused():
    for name, _ in tiny.build("gemma3").model.layers[0].named_parameters():
        layer = tiny.build("gemma3").model.layers[0]
        block, parameter = describe(layer), layer.get_parameter(name)
        whole = parameter.data
        for changed in (whole[:-1].clone(), whole.to(torch.float8_e4m3fn), whole[..., :1].expand_as(whole)):
            parameter.data = changed
            with pytest.raises(Unsupported, match="contiguous floats"):
                cpu.NativeRunner(Stack([block]), library.core())


def test_packed_bytes_must_fit_their_format_and_shape():
    packed = FORMATS["sym_int4"].quantize(torch.randn(32, 64))
    for name, tensor, shape in (
        ("sym_int8", packed, (32, 64)),
        ("sym_int4", packed, (48, 64)),
        ("sym_int4", packed, (32, 96)),
        ("sym_int4", packed.half(), (32, 64)),
        ("sym_int4", packed[:1].expand(32, -1), (32, 64)),
    ):
        with pytest.raises(Unsupported, match=f"is no {name} matrix"):
            structs.packed_matrix(FORMATS[name], tensor, shape)


def test_an_input_narrower_than_the_matrix_never_reaches_the_core():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        cpu.linear(optimize_model(nn.Linear(64, 8)), torch.ones(2, 32))
