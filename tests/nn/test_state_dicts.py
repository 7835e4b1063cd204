"""Packed bytes travel with their format, and what other libraries write from a model loads again."""

import copy
import io

import accelerate
import huggingface_hub
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from tiny import assert_fused, error, result
from torch import nn

import ipex_lowbit
from ipex_lowbit import AutoModelForCausalLM, dequantize, explain, optimize_model


def pair(name, other=None):
    """Two models whose weights differ."""
    calibration = [tiny.text()] if name == "w8a8" else None
    source = optimize_model(tiny.build("llama"), name, calibration=calibration)
    return source, optimize_model(tiny.stir(tiny.build("llama")), other or name)


def each_entry(change):
    return lambda state: {key: change(value) for key, value in state.items()}


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


plain = each_entry(lambda value: torch.tensor(value.numpy()))
JOURNEYS = {
    "none": lambda state: state,
    "deepcopy": copy.deepcopy,
    "clones": each_entry(lambda value: value.detach().cpu().clone()),
    "a cast": each_entry(lambda value: value.double()),
    "torch.save": through_torch_save,
    "numpy": plain,
    "a file's tensors, cast": lambda state: each_entry(lambda value: value.float())(plain(state)),
}


@pytest.mark.parametrize("name", ["nf4", "w8a8"])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_state_dict_arrives_whole(journey, name):
    source, target = pair(name)
    result(target, tiny.text())
    target.load_state_dict(JOURNEYS[journey](source.state_dict()))
    assert torch.equal(result(target, tiny.text()), result(source, tiny.text()))
    assert explain(target).formats == explain(source).formats
    assert target.lm_head.weight is target.model.embed_tokens.weight


@pytest.mark.parametrize("formats", [("nf4", "sym_int4"), ("fp8", "sym_int8"), ("bf16", "fp16"), ("fp4", "sym_int5")])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_another_format_is_refused(journey, formats):
    source, target = pair(*formats)
    before = target.model.layers[0].mlp.up_proj.weight.clone()
    with pytest.raises(RuntimeError, match=f"up_proj.weight: it is in the format {formats[0]}"):
        target.load_state_dict(JOURNEYS[journey](source.state_dict()))
    assert torch.equal(target.model.layers[0].mlp.up_proj.weight, before)


def test_bytes_without_a_format_are_refused_with_the_way():
    source, target = pair("nf4")
    bare = {key: value for key, value in plain(source.state_dict()).items() if not key.endswith("_format")}
    with pytest.raises(RuntimeError, match=r"could be sym_int4 or nf4 or fp4.*state_dict\(\) \| state"):
        target.load_state_dict(bare, strict=False)
    target.load_state_dict(target.state_dict() | bare)
    assert torch.equal(result(target, tiny.text()), result(source, tiny.text()))


def test_bytes_are_never_taken_for_numbers():
    source, target = pair("sym_int8")
    state, key = source.state_dict(), "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(state[key].float(), dequantize(source).state_dict()[key])
    for arithmetic in (lambda each: each * 0.5, lambda each: each + each, lambda each: each.sum()):
        with pytest.raises(ValueError, match="holds packed bytes"):
            arithmetic(state[key])
    with pytest.raises(ValueError, match="edited in place"):
        state[key].zero_()
    for spoil in (lambda each: (each + each) / 2, lambda each: each * 0.9, lambda each: each.to(torch.float8_e5m2)):
        with pytest.raises(RuntimeError, match=f"Cannot load {key}"):
            target.load_state_dict(each_entry(spoil)(plain(state)))
    with pytest.raises(RuntimeError, match="size mismatch"):
        tiny.build("llama").load_state_dict(state, strict=False)


@pytest.mark.parametrize("tensors", [lambda model: model.state_dict().values(), lambda model: model.parameters()])
def test_copying_tensor_by_tensor(tensors):
    source, target = pair("nf4")
    result(target, tiny.text())
    for mine, theirs in zip(tensors(target), tensors(source), strict=True):
        mine.data.copy_(theirs.data)
    assert torch.equal(result(target, tiny.text()), result(source, tiny.text()))
    assert explain(target).formats == explain(source).formats


def test_a_cpu_embedding_stays_tied(tmp_path):
    source, target = (optimize_model(each, cpu_embedding=True) for each in pair("sym_int4"))
    target.to("cpu").model.load_state_dict(source.model.state_dict())
    assert torch.equal(result(target, tiny.text()), result(source, tiny.text()))


def test_a_module_of_the_users_around_a_packed_model_saves_the_bytes(tmp_path):
    source, target = (nn.ModuleDict({"body": each.model, "head": nn.Linear(72, 1)}) for each in pair("nf4"))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "file")
    target.load_state_dict(safetensors.torch.load_file(tmp_path / "file"))
    assert torch.equal(result(target.body, tiny.text()), result(source.body, tiny.text()))
    assert (tmp_path / "file").stat().st_size < 1.2 * explain(source).weight_bytes


def test_an_earlier_state_is_saved_in_the_form_that_the_model_has_now(tmp_path):
    model, stock = tiny.exact("llama-biased")
    earlier = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="held as floats"):
        model.lm_head.weight.data = model.lm_head.weight * 2
    model.save_pretrained(tmp_path, state_dict=earlier)
    assert error(result(AutoModelForCausalLM.from_pretrained(tmp_path), tiny.text()), result(stock, tiny.text())) < 2e-5


def test_functional_calls_and_emptied_models():
    (model, stock), ids = tiny.exact("llama-biased"), tiny.text(1)["input_ids"]
    state, expected = model.state_dict(), stock(ids).logits
    for given in (state, dict(stock.named_parameters())):
        head = {key.removeprefix("lm_head."): value for key, value in given.items() if key.startswith("lm_head.")}
        x = tiny.pixels(3, 72)
        assert error(torch.func.functional_call(model.lm_head, head, (x,)), stock.lm_head(x)) < 1e-6
    model.model.layers.to_empty(device="cpu")
    model.load_state_dict(state)
    assert error(model(ids).logits, expected) < 2e-5


def test_a_state_dict_given_to_save_pretrained_is_checked(tmp_path):
    source, target = pair("sym_int4")
    target.save_pretrained(tmp_path, state_dict=each_entry(lambda value: value.double())(source.state_dict()))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert torch.equal(result(AutoModelForCausalLM.from_pretrained(tmp_path), tiny.text()), result(source, tiny.text()))
    for other in (tiny.build("llama"), pair("nf4")[0]):
        with pytest.raises(ValueError, match="Cannot save the state dict's"):
            target.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def with_accelerate(source, target, folder):
    accelerate.Accelerator().save_model(source, folder)
    accelerate.load_checkpoint_in_model(target, str(folder))
    source.config.save_pretrained(folder)
    return target, AutoModelForCausalLM.from_pretrained(folder)


def with_safetensors(source, target, folder):
    safetensors.torch.save_model(source, folder / "file")
    safetensors.torch.load_model(target, folder / "file")
    return (target,)


def with_the_class(source, target, folder):
    transformers.PreTrainedModel.save_pretrained(source, folder)
    return (AutoModelForCausalLM.from_pretrained(folder),)


@pytest.mark.parametrize("saver", [with_accelerate, with_safetensors, with_the_class])
def test_other_savers_write_the_bytes(saver, tmp_path):
    source, target = pair("nf4")
    for loaded in saver(source, target, tmp_path):
        assert torch.equal(result(loaded, tiny.text()), result(source, tiny.text()))
        assert_fused(loaded)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.2 * explain(source).weight_bytes


def test_a_part_saves_a_checkpoint_of_its_own(tmp_path):
    model, images = optimize_model(tiny.build("internvl-chat"), kv_cache="fp8"), tiny.pixels(1, 3, 28, 28)
    for part, given in ((model.model.vision_tower, images), (model.model.language_model, tiny.text()["input_ids"])):
        part.save_pretrained(tmp_path)
        loaded = ipex_lowbit.AutoModel.from_pretrained(tmp_path)
        assert torch.equal(loaded(given).last_hidden_state, part(given).last_hidden_state)
        assert_fused(loaded)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.1.mlp"])
def test_a_model_around_an_optimized_part_saves_its_values(part, tmp_path):
    model = tiny.build("llama-biased")
    optimize_model(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(result(loaded, tiny.text()), result(dequantize(model), tiny.text())) < 1e-6
    assert error(result(loaded, tiny.text()), result(tiny.build("llama-biased"), tiny.text())) > 0.01


class Shared(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 8)


def test_a_hub_mixin_saves_the_values(tmp_path):
    model = optimize_model(Shared())
    safetensors.torch.save_file(model.state_dict(), tmp_path / "file")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "file")["linear.weight"], model.linear.dequantized())
    model.save_pretrained(tmp_path)
    assert torch.equal(Shared.from_pretrained(str(tmp_path)).linear.weight, model.linear.dequantized())


def test_sentence_transformers_load_and_save(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    def embed(model):
        return model.encode(["a cat", "two dogs"], convert_to_tensor=True)

    source, saved = str(tmp_path / "source"), str(tmp_path / "saved")
    tiny.stir(transformers.BertModel(transformers.BertConfig(**tiny.TEXT))).save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    loaded = SentenceTransformer(source, model_kwargs={"quantization_config": ipex_lowbit.LowBitConfig("fp16")})
    assert error(embed(loaded), embed(SentenceTransformer(source))) < 2e-3 and explain(loaded).formats
    model = optimize_model(SentenceTransformer(source).append(Dense(72, 16)))
    model.save(saved)
    reloaded = SentenceTransformer(saved)
    assert torch.equal(embed(reloaded), embed(model)) and explain(reloaded).formats == explain(model).formats


@pytest.mark.filterwarnings("ignore::ipex_lowbit.FallbackWarning")
def test_offloading(tmp_path):
    for offload in (accelerate.cpu_offload, lambda model, device: accelerate.disk_offload(model, tmp_path, device)):
        model, stock = tiny.exact("llama")
        assert error(result(offload(model, "cpu"), tiny.text()), result(stock, tiny.text())) < 2e-5
