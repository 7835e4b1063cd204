"""The contracts of the private names in hf/internals.py. When one fails, transformers has changed under us."""

import copy
import inspect

import pytest
import tiny
import torch
import transformers

from ipex_lowbit import transformers_internals as internals
from ipex_lowbit.hf.generation import entry
from ipex_lowbit.kv import KVLayer


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_layers_take_the_arguments_we_read(family):
    names = inspect.signature(type(tiny.build(family).model.layers[0]).forward).parameters
    assert {"hidden_states", "attention_mask", "position_embeddings", "cache"} <= set(names)


def test_our_cache_layer_covers_the_stock_ones():
    for name, member in inspect.getmembers(internals.DynamicSlidingWindowLayer, inspect.isfunction):
        if not name.startswith("_") and name not in (
            "offload",
            "prefetch",
        ):  # These two go through `keys` and `values`.
            assert getattr(KVLayer, name) is not member, name


def test_output_capturing():
    model, seen = tiny.build("llama", "eager"), []
    model.model.layers[0].register_forward_pre_hook(lambda *args: seen.append(internals.captured_inner_outputs()))
    for options in ({}, {"output_hidden_states": True}, {"output_attentions": True}):
        model(**tiny.text(), **options)
    hooks = model.model.layers[0].self_attn._forward_hooks.values()
    assert seen == [[], [], ["attentions"]] and hooks and all(map(internals.is_capturing_hook, hooks))


def test_names():
    model = tiny.build("llama")
    assert internals.replaced_loop_method(model) is None and internals.has_stock_masks(model.config)
    assert vars(model.config)[internals.ATTENTION_SETTING] == "sdpa"
    assert dict(internals.declared_ties(model)) == {"lm_head.weight": "model.embed_tokens.weight"}
    for name, place in internals._CUSTOM_LOOP_READERS.items():
        assert list(inspect.signature(getattr(model, name)).parameters)[place] == "custom_generate"
    assert list(inspect.signature(model.generate).parameters)[entry._PLACE_OF_CUSTOM_GENERATE] == "custom_generate"
    assert internals.class_made_by(transformers.AutoModelForCausalLM, "llama") == "LlamaForCausalLM"


def test_load_hooks(tmp_path):
    reports = []

    class Hooked(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            internals.load_uncast(self, ["model.norm.weight"])
            internals.after_tensors_load(self, lambda *report: reports.append(copy.deepcopy(report)))

    tiny.build("llama").half().save_pretrained(tmp_path)
    model = Hooked.from_pretrained(tmp_path, dtype=torch.float32)
    assert reports == [({"lm_head.weight"}, [], set())]
    assert (model.model.norm.weight.dtype, model.lm_head.weight.dtype) == (torch.float16, torch.float32)


def test_checkpoint_names():
    names = internals.CheckpointNames(tiny.build("mixtral"))
    assert names.find("layers.0.self_attn.q_proj.weight") == ("model.layers.0.self_attn.q_proj.weight", None)
    key, pattern = names.find("model.layers.0.block_sparse_moe.experts.2.w3.weight")
    assert key == "model.layers.0.mlp.experts.gate_up_proj" and not names.only_transposes(pattern)
    gate, up = names.patterns_beside(pattern)
    rows = zip((gate, gate, up, up), torch.arange(4).view(4, 1, 1), strict=True)
    assert names.convert(key, list(rows))[key].flatten(1).tolist() == [[0, 2], [1, 3]]
