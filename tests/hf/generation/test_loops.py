"""The engine's loops against transformers' own, on the same optimized model."""

import copy
import signal
import sys

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, greedy

from ipex_lowbit import FallbackWarning, explain, optimize_model
from ipex_lowbit.backends.cpu import library
from ipex_lowbit.engine import Engine

REPETITIVE = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4 + [5, 6]])}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def both(model, given, make_options=dict, **options):
    """The engine's result and the stock loop's, each with the random state that it leaves."""
    results = []
    for generate in (model.generate, lambda **all: type(model).generate(model, **all)):
        torch.manual_seed(5)
        results.append((generate(**given, **{"max_new_tokens": 12} | options, **make_options()), torch.get_rng_state()))
    assert explain(model).decode_loop == "engine", explain(model)
    assert torch.equal(results[0][1], results[1][1])
    return results[0][0], results[1][0]


def held_by(layer):
    if hasattr(layer, "conv_states"):
        return layer.cumulative_length_linear, layer.conv_states, layer.recurrent_states
    return () if type(layer).__name__ == "DummyLayer" else (layer.get_seq_length(), layer.keys, layer.values)


def assert_same_output(got, expected):
    assert type(got) is type(expected) and got.keys() == expected.keys()
    assert torch.equal(got.sequences, expected.sequences)
    for name in {"scores", "logits"} & got.keys():
        torch.testing.assert_close(torch.stack(got[name]), torch.stack(expected[name]), rtol=0, atol=2e-5)
    for ours, theirs in zip(got.cache.layers, expected.cache.layers, strict=True):
        torch.testing.assert_close(held_by(ours), held_by(theirs), rtol=0, atol=2e-5)


def early_ends(model, given):
    """End tokens at which the rows stop at different steps."""
    tokens = greedy(model, given, 9)[:, -9:]
    return [int(tokens[0, 2]), int(tokens[-1, 6])]


OPTIONS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 0},
    "top-k": {"do_sample": True, "top_k": 7, "temperature": 1.7, "num_return_sequences": 2},
    "top-p": {"do_sample": True, "top_p": 0.7, "temperature": 0.8},
    "more warpers": {
        "do_sample": True,
        "top_k": 30,
        "top_p": 0.95,
        "min_p": 0.05,
        "typical_p": 0.9,
        "eta_cutoff": 0.01,
    },
    "renormalized": {"do_sample": True, "top_k": 5, "renormalize_logits": True},
    "penalties": {"repetition_penalty": 1.6, "no_repeat_ngram_size": 2, "min_new_tokens": 5, "bad_words_ids": [[7]]},
    "minimum": {"min_new_tokens": 5},
    "chunks": {"prefill_chunk_size": 4},
    "a forced end": {"forced_eos_token_id": 9, "exponential_decay_length_penalty": (3, 1.5)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_results_equal_the_stock_loops(name, backend):
    model, given = exact("qwen2")[0], tiny.text()
    options = OPTIONS[name] | {"eos_token_id": early_ends(model, given)}
    assert torch.equal(*both(model, given, **options))
    assert_same_output(*both(model, given, **options, **EVERYTHING))
    assert_fused(model, backend)


@pytest.mark.parametrize("family", [*tiny.DECODERS, *(name for name in tiny.SEEING if name != "mllama")])
def test_every_language_model(family):
    """Gemma caps its logits here, and phi3 starts again at its long RoPE's boundary."""
    model = exact(family)[0]
    if family.startswith("gemma") and family in tiny.DECODERS:
        model.config.final_logit_softcapping = 1.5
    # Gemma 4's plain forward caches its padding too, which the engine leaves out.
    given = tiny.text(padded=False) if family.startswith("gemma4") else tiny.inputs(family)
    assert_same_output(*both(model, given, min_new_tokens=12, **EVERYTHING))
    assert_fused(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi"])
def test_the_engine_caches_the_very_bits_of_the_layers(family, dtype):
    """It runs long enough for the states to grow, the rings to wrap, and the angles to be made again."""
    model, given = optimize_model(tiny.build(family).to(dtype), kv_cache="sym_int8"), tiny.text(2, 19)
    output = greedy(model, given, 140, return_dict_in_generate=True)
    assert explain(model).decode_loop == "engine"
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 140), value=1)
    cache, positions = transformers.DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp_min(0)
    for part in (slice(0, 19), *(slice(first, min(first + 8, 158)) for first in range(19, 158, 8))):
        inputs = {"attention_mask": mask[:, : part.stop], "position_ids": positions[:, part]}
        model(output.sequences[:, part], **inputs, cache=cache)
    for ours, theirs in zip(output.cache.layers, cache.layers, strict=True):
        assert all(map(torch.equal, ours.encoded(), theirs.encoded()))


def test_a_token_is_one_native_call_and_runs_no_module(monkeypatch):
    model, core, calls = optimize_model(tiny.build("llama")), library.core(), []
    greedy(model, tiny.text(1), 1)
    for name in ("step", "linear", "gather"):
        native = getattr(core, name)
        monkeypatch.setattr(core, name, lambda *args, name=name, native=native: calls.append(name) or native(*args))
    monkeypatch.setattr(type(model.model.layers[0]), "_call_impl", None)
    greedy(model, tiny.text(1), 30)
    assert calls == ["step"] * 30


def test_padding_and_finished_rows_are_not_computed(monkeypatch):
    (model, _), given, native, tokens = exact("llama"), tiny.text(), library.core().step, []
    ends = early_ends(model, given)

    def step(threads, stack, step, resume):
        tokens.append(sum(step.sequences[row].tokens for row in range(step.sequence_count)))
        return native(threads, stack, step, resume)

    monkeypatch.setattr(library.core(), "step", step)
    new = model.generate(**given, max_new_tokens=12, eos_token_id=ends)[:, 21:]
    assert tokens[0] == given["attention_mask"].sum() and tokens[-1] < 3
    assert sum(tokens[1:]) == (torch.isin(new, torch.tensor(ends)).cumsum(1) == 0)[:, :-1].sum()


class Recorder:
    """A streamer, a processor and a criterion, which notes all that it is given."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(("put", tokens.dtype, tokens.tolist()))

    def end(self):
        self.seen.append("end")

    def processor(self, ids, scores):
        self.seen.append(("processor", ids.tolist(), scores.dtype, scores.topk(3).indices.tolist()))
        return scores.index_fill_(1, ids[0, -1:] + 1, -torch.inf)

    def criterion(self, ids, scores, **kwargs):
        self.seen.append(("criterion", ids.tolist(), scores and len(scores)))
        return ids[:, -1] % 7 == 0

    def options(self):
        return {"streamer": self, "logits_processor": [self.processor], "stopping_criteria": [self.criterion]}


@pytest.mark.parametrize("options", [{}, EVERYTHING, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}])
def test_the_callers_code_sees_what_it_would_in_stock(options):
    recorders = [Recorder(), Recorder()]
    given = REPETITIVE if "prompt_lookup_num_tokens" in options else tiny.text()
    both(exact("llama")[0], given, iter(each.options() for each in recorders).__next__, **options)
    assert recorders[0].seen == recorders[1].seen and len(recorders[0].seen) > 6


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 3, "temperature": 0.3}, {"eos_token_id": None}])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_prompt_lookup(family, options, monkeypatch):
    model, fed, step = exact(family)[0], [], Engine.step
    prompt = {"input_ids": greedy(model, REPETITIVE, 40)}
    monkeypatch.setattr(Engine, "step", lambda self, feeds: fed.append(len(feeds[0].ids)) or step(self, feeds))
    assert_same_output(*both(model, prompt, prompt_lookup_num_tokens=4, max_new_tokens=30, **options, **EVERYTHING))
    assert max(fed[1:]) > 1


@pytest.mark.parametrize("lookahead", [0, 3])
def test_a_cache_is_carried_on(lookahead):
    """The second turn's padding lies in the middle of the rows."""
    (model, stock), turns = exact("qwen2"), [tiny.text(1 if lookahead else 3), tiny.text(1 if lookahead else 3, 9)]
    caches, results = [transformers.DynamicCache(config=model.config) for _ in range(2)], []
    for each, cache, extra in zip((model, stock), caches, ({"lookahead": lookahead}, {}), strict=True):
        first = greedy(each, turns[0], 5, cache=cache)
        mask = torch.cat([turns[0]["attention_mask"], torch.ones_like(first[:, :5]), turns[1]["attention_mask"]], 1)
        second = {"input_ids": torch.cat([first, turns[1]["input_ids"]], 1), "attention_mask": mask}
        results.append(greedy(each, second, cache=cache, **extra))
    assert torch.equal(*results) and caches[0].get_seq_length() == caches[1].get_seq_length()
    assert explain(model).decode_loop == "engine"


def test_unusual_masks_and_positions():
    (model, stock), given = exact("mistral"), tiny.text()
    right_padded = {name: each.flip(1) for name, each in given.items()}
    right_padded["attention_mask"][2, 13:19] = 1  # Every query must see some key within its window.
    for each in (right_padded, given | {"position_ids": torch.arange(21)[None] * 2 + 5}):
        got, expected = (greedy(one, each, **EVERYTHING) for one in (model, stock))
        assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 2e-5
        assert explain(model).decode_loop == "engine"


def test_angles_that_depend_on_the_length():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = optimize_model(
        tiny.build("llama", max_position_embeddings=16, rope_parameters=rope), "fp16", kv_cache="fp32"
    )
    stock = tiny.oracle(model)
    for _ in range(2):
        got, expected = (greedy(each, tiny.text(), prefill_chunk_size=None, **EVERYTHING) for each in (model, stock))
        assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 2e-5
    assert explain(model).decode_loop == "engine"


def test_a_streamer_that_edits_the_callers_cache():
    class Forgetful(Recorder):
        def put(self, tokens):
            for layer in self.cache.layers if self.cache.get_seq_length() == 24 else ():
                layer.values = -layer.values

    results = []
    for model in exact("llama"):
        streamer = Forgetful()
        streamer.cache = transformers.DynamicCache()
        results.append(
            torch.stack(greedy(model, tiny.text(), cache=streamer.cache, streamer=streamer, **EVERYTHING).logits)
        )
    assert error(*results) < 2e-5


def hooked(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, args, y: None) and {}


STOCK_ONLY = {
    "beam_search": lambda model: {"num_beams": 2},
    "output_hidden_states": lambda model: {"output_hidden_states": True},
    "no cache": lambda model: {"use_cache": False},
    "a model drafts": lambda model: {"assistant_model": tiny.build("llama")},
    "custom_generate": lambda model: {"custom_generate": transformers.GenerationMixin._sample},
    "it has a hook": hooked(""),
    "model.norm has a hook": hooked("model.norm"),
    "model.layers.1 has a hook": hooked("model.layers.1"),
    "lm_head has a hook": hooked("lm_head"),
    "embed_tokens has a hook": hooked("model.embed_tokens"),
    "its forward is replaced": lambda model: setattr(model, "forward", model.forward) or {},
    "prepare_inputs_for_generation": lambda model: (
        setattr(model, "prepare_inputs_for_generation", model.prepare_inputs_for_generation) or {}
    ),
    "Mine has no description": lambda model: setattr(model, "__class__", type("Mine", (type(model),), {})) or {},
}


@pytest.mark.parametrize("reason", STOCK_ONLY)
def test_what_the_engine_does_not_serve_goes_to_the_stock_loop(reason):
    (model, stock), given = exact("llama"), tiny.text(1)
    assert explain(model).decode_loop is None
    greedy(model, given, 1)
    assert (explain(model).decode_loop, explain(model).decode_loop_reason) == ("engine", None)
    assert torch.equal(*(greedy(each, given, **STOCK_ONLY[reason](each)) for each in (model, stock)))
    assert explain(model).decode_loop == "transformers" and reason in explain(model).decode_loop_reason
    assert reason in str(explain(model))
    assert_fused(model)


def test_a_model_whose_outer_code_is_patched(monkeypatch):
    (model, stock), forward = exact("llama"), transformers.LlamaModel.forward
    greedy(model, tiny.text(), 1)

    def negated(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.last_hidden_state.neg_()
        return output

    monkeypatch.setattr(transformers.LlamaModel, "forward", negated)
    assert torch.equal(greedy(model, tiny.text()), greedy(stock, tiny.text()))
    assert "LlamaModel.forward is patched" in explain(model).decode_loop_reason


def test_a_hook_that_another_thread_adds_after_a_row_has_finished(monkeypatch):
    (model, stock), given, native = exact("llama"), tiny.text(), library.core().step
    options = {"max_new_tokens": 12, "eos_token_id": early_ends(model, given)}

    def step(threads, stack, step, resume):
        if step.sequence_count < 3 and not model.model.layers[0].mlp._forward_hooks:
            hooked("model.layers.0.mlp")(model)
        return native(threads, stack, step, resume)

    monkeypatch.setattr(library.core(), "step", step)
    with pytest.warns(FallbackWarning, match="hook"):
        assert torch.equal(model.generate(**given, **options), stock.generate(**given, **options))


def test_a_bad_token_id_is_refused(backend):
    model = exact("llama")[0]
    for bad in (-1, tiny.VOCABULARY):
        with pytest.raises(IndexError, match=f"Token id {bad} is outside the vocabulary"):
            greedy(model, {"input_ids": torch.tensor([[5, bad]])})


@pytest.mark.skipif(sys.platform != "linux", reason="uses a timer")
@pytest.mark.parametrize(("prompt", "new"), [(150_000, 1), (5, 10**6)])
def test_ctrl_c_leaves_the_model_and_the_cache_usable(prompt, new):
    model, cache = exact("qwen2")[0], transformers.DynamicCache()
    expected, previous = greedy(model, tiny.text()), signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            greedy(model, {"input_ids": torch.full((1, prompt), 7)}, new, cache=cache)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert torch.equal(greedy(model, tiny.text()), expected)
    length = cache.get_seq_length()
    greedy(model, {"input_ids": torch.full((1, length + 1), 7)}, 2, cache=copy.deepcopy(cache))
    assert [layer.get_seq_length() for layer in cache.layers] == [length] * 2


@pytest.mark.parametrize("vocabulary", [5, 16, 531])
def test_the_core_finds_the_token_that_argmax_does(vocabulary, level):
    """The head's rows are all alike but for their bias, so that there are ties, infinities and a NaN."""
    model = tiny.build("phi", vocab_size=vocabulary, eos_token_id=None)
    model.lm_head.weight.zero_()
    optimize_model(model, None)
    for bias in (-torch.rand(vocabulary).round() - 1, torch.arange(vocabulary) - 999.0, torch.randn(vocabulary)):
        for special in (None, -torch.inf, torch.inf, torch.nan):
            model.lm_head.bias.copy_(bias)[-2] = special or bias[-2]
            tokens = model.generate(torch.tensor([[1], [3]]), max_new_tokens=3)
            assert (tokens[:, 1:] == model.lm_head.bias.argmax()).all() and explain(model).decode_loop == "engine"


def test_criteria_that_edit_what_they_are_given():
    model, given = exact("llama")[0], tiny.text(1)

    def make_options():
        ends = transformers.EosTokenCriteria(99)

        def edit(ids, scores, **kwargs):
            ids[:, -1] = ids[:, -1] // 2
            if ids.shape[1] == 26:
                ends.eos_token_id = torch.arange(100)
            return False

        return {"stopping_criteria": [edit, ends]}

    got, expected = both(model, given, make_options)
    assert torch.equal(got, expected) and got.shape[1] == 27


def test_chunks_that_would_change_the_angles_go_to_the_stock_loop():
    (model, stock), given = exact("phi3"), tiny.text(1, 40)
    assert torch.equal(*(greedy(each, given, prefill_chunk_size=9) for each in (model, stock)))
    assert "prefill_chunk_size" in explain(model).decode_loop_reason
