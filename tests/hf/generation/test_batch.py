"""`generate_batch`, against `generate` on each prompt alone."""

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, exact
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ipex_lowbit import FallbackWarning, explain, optimize_model

PROMPTS = [tiny.text(1, length)["input_ids"][0].tolist() for length in (40, 1, 19, 3, 25)]


def alone(model, prompt, **options):
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi", "phi3", "smolvlm", "qwen3-next", "lfm2", "gemma4"])
def test_each_prompt_gets_what_it_would_alone(family, backend):
    (model, stock), options = exact(family), {"max_new_tokens": 10, "repetition_penalty": 1.3}
    options["eos_token_id"] = alone(stock, PROMPTS[2], **options)[4]
    batching = ContinuousBatchingConfig(max_batch_tokens=16, max_requests_per_batch=3)
    outputs = model.generate_batch(PROMPTS, GenerationConfig(**options), batching)
    assert list(outputs) == [f"req_{number}" for number in range(5)] and explain(model).decode_loop == "engine"
    for output, prompt in zip(outputs.values(), PROMPTS, strict=True):
        assert type(output) is GenerationOutput and output.status == RequestStatus.FINISHED and output.error is None
        assert output.prompt_ids == prompt and output.generated_tokens == alone(stock, prompt, **options)
    assert len(outputs["req_2"].generated_tokens) <= 5
    assert_fused(model, backend)


def test_dynamic_rope_does_not_depend_on_the_neighbours():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = optimize_model(tiny.build("llama", max_position_embeddings=16, rope_parameters=rope), "fp16")
    options = {"max_new_tokens": 6, "continuous_batching_config": ContinuousBatchingConfig(return_logprobs=True)}
    together = model.generate_batch(PROMPTS, **options)
    assert together["req_2"].logprobs == model.generate_batch(PROMPTS[2:3], **options)["req_0"].logprobs


def test_sampling_logprobs_and_timestamps():
    model, stock = exact("llama")
    config = GenerationConfig(do_sample=True, top_k=9, num_return_sequences=2, max_new_tokens=6, min_new_tokens=6)
    batching = ContinuousBatchingConfig(seed=3, return_logprobs=True)
    outputs, again = (model.generate_batch(PROMPTS[2:4], config, batching, record_timestamps=True) for _ in range(2))
    assert list(outputs) == ["req_0__child#0", "req_0", "req_1__child#0", "req_1"]
    assert len({tuple(each.generated_tokens) for each in outputs.values()}) == 4
    for name, output in outputs.items():
        assert output.generated_tokens == again[name].generated_tokens
        logits = stock(torch.tensor([output.prompt_ids + output.generated_tokens])).logits[0, -7:-1]
        logits[:, 2] = -torch.inf
        logits[logits < logits.topk(9).values[:, -1:]] = -torch.inf
        expected = logits.log_softmax(-1)[range(6), output.generated_tokens]
        torch.testing.assert_close(torch.tensor(output.logprobs), expected, rtol=0, atol=1e-4)
        assert output.lifespan[0] <= output.timestamps[0] < output.timestamps[5] == output.lifespan[1]


def test_limits_of_length():
    model = optimize_model(tiny.build("llama", max_position_embeddings=30, eos_token_id=None))
    assert model.generate_batch([]) == {}
    assert len(model.generate_batch(PROMPTS[2:3])["req_0"].generated_tokens) == 30 - 19
    assert len(model.generate_batch([torch.tensor(PROMPTS[2])], max_length=22)["req_0"].generated_tokens) == 3
    ids = torch.tensor(PROMPTS[2:3])
    paged = model.generate(ids, max_new_tokens=4, cache_implementation="paged")
    assert torch.equal(paged[0], model.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[5], []], {}, "empty"),
        ([[5, tiny.VOCABULARY]], {}, "101, which is no token id"),
        ([[5, 1.5]], {}, "1.5, which is no token id"),
        (["Hello"], {}, "lists of token ids"),
        ([5, 6], {}, "lists of token ids"),
        ([[5, 6]], {"max_length": 2}, "2 tokens, and max_length is 2"),
        ([[5]], {"num_beams": 2}, "no beam search"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[5]], {"continuous_batching_config": ContinuousBatchingConfig(max_batch_tokens=0)}, "at least one"),
    ],
)
def test_bad_input_is_refused(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        exact("llama")[0].generate_batch(inputs, **options)


def test_a_model_that_the_engine_does_not_serve(monkeypatch):
    model, calls = exact("llama")[0], []
    model.lm_head.register_forward_hook(lambda *args: None)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate_batch", lambda *args, **kwargs: calls.append(args[1]))
    with pytest.warns(FallbackWarning, match="lm_head has a hook"):
        model.generate_batch(PROMPTS)
    assert calls == [PROMPTS] and explain(model).decode_loop == "transformers"


def test_an_unknown_option_gives_a_warning():
    with pytest.warns(UserWarning, match="does not know temprature"):
        exact("llama")[0].generate_batch([[5]], max_new_tokens=1, temprature=2)
