"""Small models of awkward sizes in which every parameter matters, and their inputs."""

import copy
import functools
import re

import torch
import transformers as tf
from remote_intern_vit.modeling_intern_vit import InternVisionConfig, InternVisionModel

from ipex_lowbit import dequantize, explain, optimize_model

VOCABULARY, IMAGE_TOKEN = 101, 100
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
TEXT = {**WORDS, **SIZES, "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
VISION = {**SIZES, "num_attention_heads": 3, "image_size": 35, "patch_size": 7}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 6,
    "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
}
GEMMA = {**TEXT, **WINDOWS, "head_dim": 40, "query_pre_attn_scalar": 24}

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.7}
DELTA_NET = {
    **TEXT,
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20, "linear_value_head_dim": 72},
    "head_dim": 24,
}
LFM2 = {**TEXT, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 4}
GEMMA4 = {**TEXT, "sliding_window": 7, "head_dim": 24, "global_head_dim": 40, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4_SHARED = {
    **GEMMA4,
    **{"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 20,
}
GEMMA4_EXPERTS = {
    **GEMMA4,
    **WINDOWS,
    **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
QWEN_TOWER = {
    **{"depth": 2, "hidden_size": 48, "intermediate_size": 52, "num_heads": 2, "out_hidden_size": 72, "patch_size": 4},
    **{"temporal_patch_size": 1, "spatial_merge_size": 2},
}
ENCODER = {**WORDS, **SIZES, "num_attention_heads": 3}
WHISPER = {
    **WORDS,
    **{"d_model": 72, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64},
    **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 100))},
    **{"encoder_attention_heads": 3, "decoder_attention_heads": 2, "decoder_start_token_id": 1},
    "begin_suppress_tokens": None,
}


def three_axes(*sections, share=1.0):
    return {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": list(sections),
        "partial_rotary_factor": share,
    }


def qwen_vl(config, text, **vision):
    tokens = {"image_token_id": IMAGE_TOKEN, "video_token_id": 99, "vision_start_token_id": 98}
    return functools.partial(config, text_config=text, vision_config=QWEN_TOWER | vision, **tokens)


def mllama(**changes):
    text = TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1], "rope_parameters": dict(LLAMA3)}
    vision = SIZES | {"attention_heads": 3, "image_size": 14, "patch_size": 7, "num_global_layers": 1}
    vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 144}
    return tf.MllamaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE_TOKEN, **changes)


def with_tower(config, vision, **options):
    return functools.partial(
        config, text_config=TEXT | {"model_type": "llama"}, vision_config=vision, image_token_id=IMAGE_TOKEN, **options
    )


make = functools.partial
DECODERS = {
    "llama": make(tf.LlamaConfig, **TEXT, head_dim=32, tie_word_embeddings=True),
    "llama-biased": make(tf.LlamaConfig, **TEXT, attention_bias=True, mlp_bias=True, rope_parameters=dict(LLAMA3)),
    "mistral": make(tf.MistralConfig, **TEXT, head_dim=16, sliding_window=7),
    "qwen2": make(tf.Qwen2Config, **TEXT, **WINDOWS, use_sliding_window=True),
    "qwen3": make(tf.Qwen3Config, **TEXT, head_dim=80),
    "gemma2": make(tf.Gemma2Config, **GEMMA, attn_logit_softcapping=2.0),
    "gemma3": make(tf.Gemma3TextConfig, **GEMMA),
    "phi": make(tf.PhiConfig, **TEXT, partial_rotary_factor=0.5),
    "phi-qk-norm": make(tf.PhiConfig, **TEXT, partial_rotary_factor=0.5, qk_layernorm=True),
    "phi3": make(tf.Phi3Config, **TEXT, original_max_position_embeddings=26, rope_parameters=dict(LONGROPE)),
    "mixtral": make(tf.MixtralConfig, **TEXT, **LOCAL_EXPERTS, sliding_window=7),
    "qwen3-moe": make(tf.Qwen3MoeConfig, **TEXT, **EXPERTS, mlp_only_layers=[0], norm_topk_prob=False),
    "granite": make(tf.GraniteConfig, **TEXT, **GRANITE),
    "granite-moe": make(tf.GraniteMoeConfig, **TEXT, **GRANITE, **LOCAL_EXPERTS),
    "gpt-oss": make(tf.GptOssConfig, **TEXT, **WINDOWS, **LOCAL_EXPERTS, head_dim=16, swiglu_limit=1.0),
    "qwen3.5": make(tf.Qwen3_5TextConfig, **DELTA_NET, rope_parameters=three_axes(2, 2, 2, share=0.5)),
    "qwen3.5-moe": make(tf.Qwen3_5MoeTextConfig, **DELTA_NET, **EXPERTS, shared_expert_intermediate_size=36),
    "qwen3-next": make(tf.Qwen3NextConfig, **DELTA_NET, **EXPERTS, shared_expert_intermediate_size=36),
    "lfm2": make(tf.Lfm2Config, **LFM2),
    "lfm2-biased": make(tf.Lfm2Config, **LFM2, conv_bias=True, conv_L_cache=5),
    "gemma4": make(tf.Gemma4TextConfig, **GEMMA4_SHARED),
    "gemma4-moe": make(tf.Gemma4TextConfig, **GEMMA4_EXPERTS),
}
RECURRENT = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "lfm2", "lfm2-biased"]
SEEING = {
    "mllama": mllama,
    "idefics3": with_tower(tf.Idefics3Config, VISION | {"image_size": 28}, pad_token_id=0),
    "smolvlm": with_tower(tf.SmolVLMConfig, VISION | {"image_size": 28}, pad_token_id=0),
    "internvl-chat": with_tower(
        tf.InternVLConfig, VISION | {"image_size": 28}, vision_feature_layer=-2, image_seq_length=4
    ),
    "gemma3-vision": make(
        tf.Gemma3Config,
        text_config=GEMMA,
        vision_config=VISION | {"image_size": 28, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
    ),
    "qwen2.5-vl": qwen_vl(
        tf.Qwen2_5_VLConfig, TEXT | {"rope_parameters": three_axes(2, 2, 2)}, window_size=8, fullatt_block_indexes=[1]
    ),
    "qwen3-vl": qwen_vl(
        tf.Qwen3VLConfig,
        TEXT | {"head_dim": 12, "rope_parameters": three_axes(2, 2, 2)},
        num_position_embeddings=16,
        deepstack_visual_indexes=[0],
    ),
    "qwen3.5-vl": qwen_vl(
        tf.Qwen3_5Config, DELTA_NET | {"rope_parameters": three_axes(2, 2, 2, share=0.5)}, num_position_embeddings=16
    ),
}
TOWERS = {
    "siglip": make(tf.SiglipConfig, text_config=WORDS | SIZES | {"num_attention_heads": 1}, vision_config=VISION),
    "siglip2": make(tf.Siglip2VisionConfig, **SIZES, num_attention_heads=3, patch_size=4, num_patches=16),
    "internvl": make(tf.InternVLVisionConfig, **VISION, attention_bias=True),
    "internvl-rms": make(tf.InternVLVisionConfig, **VISION, use_qk_norm=True, norm_type="rms_norm"),
    "intern-vit": InternVisionConfig,
    "intern-vit-plain": make(InternVisionConfig, qk_normalization=False, norm_type="layer_norm"),
    "clip": make(tf.CLIPConfig, text_config=ENCODER, vision_config=VISION, projection_dim=20),
    "vit": make(tf.ViTConfig, **VISION | {"image_size": (42, 49)}),
    "dinov2": make(tf.Dinov2Config, **VISION, mlp_ratio=2),
    "dinov2-swiglu": make(tf.Dinov2Config, **VISION, use_swiglu_ffn=True),
}
ENCODERS = {
    "bert": make(tf.BertConfig, **ENCODER),
    "roberta": make(tf.RobertaConfig, **ENCODER),
    "xlm-roberta": make(tf.XLMRobertaConfig, **ENCODER, hidden_act="relu"),
    "distilbert": make(tf.DistilBertConfig, **WORDS, dim=72, hidden_dim=100, n_layers=2, n_heads=3),
    "mpnet": make(tf.MPNetConfig, **ENCODER),
    "modernbert": make(tf.ModernBertConfig, **ENCODER, local_attention=8, cls_token_id=1, sep_token_id=2),
}
FAMILIES = DECODERS | SEEING | TOWERS | ENCODERS | {"whisper": make(tf.WhisperConfig, **WHISPER)}
EAGER_ONLY = ("gemma2", "gpt-oss", "mpnet")


def stir(model):
    """Stock initialisation leaves gates and biases at zero and norms at one, which hides mistakes."""
    for name, parameter in model.named_parameters():
        leaf, data = name.rpartition(".")[2], parameter.data
        if "gate" in leaf and data.ndim == 1 and "bias" not in leaf:
            data.uniform_(0.5, 1)
        elif "bias" in leaf:
            data.normal_(0, 0.2)
        elif data.ndim <= 1:
            kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
            offset = int(leaf == "A_log" or bool(re.fullmatch("(Gemma[23]|Qwen3_5|Qwen3Next).*RMSNorm", kind)))
            data.uniform_(0.5 - offset, 1.5 - offset)
        else:
            data.normal_(0, (data.shape[-1] if "experts" in name else data[0].numel()) ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model.eval().requires_grad_(False)


def build(family, attention="sdpa", **changes):
    torch.manual_seed(1)
    config = FAMILIES[family](**changes)
    if isinstance(config, InternVisionConfig):
        return stir(InternVisionModel(config))
    autos = (tf.AutoModelForCausalLM, DECODERS), (tf.AutoModelForImageTextToText, SEEING)
    auto = next(
        (each for each, kinds in (*autos, (tf.AutoModelForSpeechSeq2Seq, ["whisper"])) if family in kinds), tf.AutoModel
    )
    return stir(auto.from_config(config, attn_implementation="eager" if family in EAGER_ONLY else attention))


def text(batch=3, tokens=21, padded=True):
    ids = torch.randint(3, IMAGE_TOKEN, (batch, tokens), generator=torch.Generator().manual_seed(tokens))
    mask = (torch.arange(tokens) >= torch.arange(batch)[:, None] * 4 % tokens * padded).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def mllama_images(batch, tokens, first_tokens=(9, 14)):
    """Images of two tiles and of four. The text before the first sees none."""
    tiles = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])[: len(first_tokens)].expand(batch, -1, -1)
    seen = (torch.arange(tokens)[:, None] >= torch.tensor(first_tokens))[None, :, :, None] * tiles[:, None]
    ratios = torch.tensor([2, 6])[: len(first_tokens)].expand(batch, -1)
    return {
        "pixel_values": pixels(batch, 2, 4, 3, 14, 14)[:, : len(first_tokens)],
        "aspect_ratio_ids": ratios,
        "aspect_ratio_mask": tiles,
        "cross_attention_mask": seen,
    }


def inputs(family):
    if family in DECODERS:
        return text()
    if family in ENCODERS:
        return {name: value.flip(1) for name, value in text().items()}
    if family == "whisper":
        return {"input_features": pixels(3, 8, 40), "decoder_input_ids": text(3, 5, padded=False)["input_ids"]}
    if family == "clip":
        return inputs("bert") | {"pixel_values": pixels(2, 3, 35, 35)}
    if family.endswith("-vl"):
        given = text() | {
            "pixel_values": pixels(48, 48),
            "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 8], [1, 8, 2]]),
        }
        given["input_ids"].clamp_(max=97)[:, 10:14] = IMAGE_TOKEN
        return given | {"mm_token_type_ids": (given["input_ids"] == IMAGE_TOKEN).long()}
    if family == "mllama":
        return text() | mllama_images(3, 21)
    if family in SEEING:
        given = text() | {"pixel_values": pixels(3, 3, 28, 28)}
        given["input_ids"][:, 10:14] = IMAGE_TOKEN
        if family == "gemma3-vision":
            return given | {"token_type_ids": (given["input_ids"] == IMAGE_TOKEN).long()}
        return given if family == "internvl-chat" else given | {"pixel_values": given["pixel_values"][:, None]}
    if family == "siglip":
        return text() | {"pixel_values": pixels(2, 3, 35, 35)}
    if family == "siglip2":
        mask = (torch.arange(20) < torch.tensor([[20], [12]])).long()
        return {
            "pixel_values": pixels(2, 20, 48),
            "pixel_attention_mask": mask,
            "spatial_shapes": torch.tensor([[4, 5], [3, 4]]),
        }
    return {"pixel_values": pixels(2, 3, 42, 49)}  # Not the resolution that the position embeddings have.


def on(device, given, dtype=torch.float32):
    return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in given.items()}


def result(model, given, **options):
    """The model's main output, less the padded positions."""
    output = model(**given, **options)
    if "image_embeds" in output:
        return torch.cat([output.image_embeds, output.text_embeds]).cpu().float()
    main = (output.logits if "logits" in output else output.last_hidden_state).cpu().float()
    mask = given.get("attention_mask", given.get("pixel_attention_mask"))
    return main if mask is None else main[mask.cpu().bool()[:, -main.shape[1] :]]


def oracle(model):
    stock = dequantize(model)
    if not isinstance(stock, InternVisionModel):
        stock.set_attn_implementation("eager")
        stock.set_experts_implementation("eager")
    return stock


def exact(family, **options):
    """A model in which nothing but the weights is rounded, and its oracle."""
    model = optimize_model(
        build(family, options.pop("attention", "sdpa")), **{"low_bit": "fp16", "kv_cache": "fp32"} | options
    )
    return model, oracle(model)


def greedy(model, given, tokens=8, **options):
    return model.generate(
        **copy.copy(given), **{"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False} | options
    )


def norm_error(got, expected):
    """For comparing one method's noise with another's. To bound a result, use `error`."""
    assert got.shape == expected.shape
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())


def error(got, expected):
    """Relative, by the norm or by the worst element, whichever is larger.

    Noise moves the worst element, as a share of the largest, about as much as it moves the norm. The factor leaves room
    for chance, and still lets no single wrong element hide in a large tensor.
    """
    by_norm, expected = norm_error(got, expected), expected.detach().double()
    worst = float((got.detach().double() - expected).abs().max() / expected.abs().max())
    return max(by_norm, worst / 3)


def assert_fused(model, backend=None):
    report = explain(model)
    assert report.fused_blocks == report.total_blocks > 0 and report.fallback_calls == 0, report
    assert report.backend == backend if backend else report.backend.startswith("cpu-"), report


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}, [
        type(each) for each in model.modules()
    ]


def assert_same_state(model, before):
    state, classes = snapshot(model)
    assert classes == before[1] and state.keys() == before[0].keys()
    for name, tensor in state.items():
        torch.testing.assert_close(tensor, before[0][name], rtol=0, atol=0, equal_nan=True)


def tokenizer():
    """One token for each character."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<pad>", "<s>", "</s>", "\n", "<unk>", *map(chr, range(32, 127))]
    core = Tokenizer(models.WordLevel({symbol: number for number, symbol in enumerate(symbols)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
