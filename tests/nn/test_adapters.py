"""PEFT on a low-bit model, against PEFT on the stock model that holds the same values."""

import copy
import warnings

import peft
import pytest
import tiny
import torch
import transformers
from tiny import error, exact, result

from ipex_lowbit import AutoModelForCausalLM, dequantize, explain, optimize_model

pytestmark = pytest.mark.filterwarnings("ignore::ipex_lowbit.FallbackWarning", "ignore:A packed weight was given")
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
KINDS = {
    "lora": lambda: peft.LoraConfig(**TARGETS),
    "dora": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "pissa": lambda: peft.LoraConfig(**TARGETS, init_lora_weights="pissa"),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "whole modules": lambda: peft.LoraConfig(**TARGETS, modules_to_save=["embed_tokens", "lm_head"]),
    "tokens": lambda: peft.LoraConfig(**TARGETS, trainable_token_indices=list(range(40))),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
GIVEN = tiny.text(2, 9, padded=False)


def adapted(model, config, size=0.05, seed=0):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_trains_and_reloads_onto_any_model(kind, tmp_path):
    models = [adapted(each, KINDS[kind]()) for each in exact("llama-biased")]
    got, expected = (result(each, GIVEN) for each in models)
    assert error(got, expected) < 2e-5
    gradients = []
    for model, output in zip(models, (got, expected), strict=True):
        output.square().sum().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert error(*gradients) < 1e-4
    models[0].save_pretrained(tmp_path)
    for base in exact("llama-biased"):
        assert error(result(peft.PeftModel.from_pretrained(base, tmp_path), GIVEN), expected) < 2e-5


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("kind", ["lora", "dora", "embeddings", "ia3"])
def test_merging_is_refused_with_the_way_that_works(kind, safe):
    model = adapted(exact("llama-biased")[0], KINDS[kind]())
    expected = result(model, GIVEN)
    with pytest.raises(ValueError, match=r"dequantize\(peft_model\)\.merge_and_unload\(\)"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(result(model, GIVEN), expected)
    assert error(result(dequantize(model).merge_and_unload(), GIVEN), expected) < 2e-5


@pytest.mark.parametrize(("saved", "size"), [(False, 0.01), (False, 0.1), (True, 0.01)])
def test_rounding_a_merged_adapter_again_warns(saved, size, tmp_path):
    model = optimize_model(tiny.build("llama-biased"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimize_model(dequantize(model))
        optimize_model(dequantize(model).bfloat16())
    merged = dequantize(adapted(model, KINDS["lora"](), size)).merge_and_unload()
    merged.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="Merge the adapter into the original float model"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True) if saved else optimize_model(merged)


def test_several_adapters_with_heads_of_their_own(tmp_path):
    expected = {}
    for seed, name in enumerate(("first", "second")):
        model = adapted(exact("llama-biased")[1], KINDS["whole modules"](), seed=seed)
        model.save_pretrained(tmp_path / name)
        expected[name] = result(model, GIVEN)
    model = peft.PeftModel.from_pretrained(exact("llama-biased")[0], tmp_path / "first", "first")
    model.load_adapter(tmp_path / "second", "second")
    for name in expected:
        model.set_adapter(name)
        assert error(result(model, GIVEN), expected[name]) < 2e-5

    integrated = exact("llama-biased")[0]
    integrated.load_adapter(tmp_path / "second")
    integrated.save_pretrained(tmp_path / "again")
    reloaded = peft.PeftModel.from_pretrained(exact("llama-biased")[1], tmp_path / "again")
    for each in (integrated, reloaded):
        assert error(result(each, GIVEN), expected["second"]) < 2e-5


def test_the_usual_fine_tuning_script(tmp_path):
    model = optimize_model(tiny.build("llama")).half()
    model.resize_token_embeddings(104)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(**TARGETS, task_type="CAUSAL_LM"))
    ids, before = torch.tensor([5, 103, 7, 102] * 3), copy.deepcopy(model).eval()
    options = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=0.02, use_cpu=True, gradient_checkpointing=True, report_to=[]
    )
    transformers.Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    losses = [each.eval()(ids[None], labels=ids[None]).loss for each in (model, before)]
    assert losses[0] < 0.8 * losses[1] and explain(model).formats == explain(before).formats


def test_a_checkpoint_with_adapter_layers_is_refused(tmp_path):
    model = adapted(optimize_model(tiny.build("llama")), KINDS["lora"]())
    with pytest.raises(ValueError, match=r"belongs to an adapter.*unload\(\)"):
        model.save_low_bit(tmp_path / "new")
    assert not list(tmp_path.iterdir())
    base = model.unload()
    base.save_low_bit(tmp_path)
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(tmp_path), GIVEN), result(base, GIVEN))
