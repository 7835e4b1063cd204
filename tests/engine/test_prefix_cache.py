"""A prompt that begins like an earlier text is not run again, and that changes no bit of its logits."""

import random

import pytest
import tiny
import torch

from ipex_lowbit import optimize_model
from ipex_lowbit.engine import Request, Sampler, Scheduler
from ipex_lowbit.engine.prefix_cache import MAX_TEXTS
from ipex_lowbit.fusion.model import model_plan
from ipex_lowbit.hf.generation.stepwise import opening_of


def words(count, seed):
    return random.Random(seed).choices(range(3, 97), k=count)


def scheduler_for(model, prefix_bytes=1 << 30):
    plan = model_plan(model)
    return Scheduler(plan.engine, plan.new_states, 8, 64, plan.description.restart_after, prefix_bytes)


def request(prompt, new=4, **options):
    return Request(prompt, Sampler(), lambda history: history.length == len(prompt) + new, True, **options)


def run(scheduler, *requests):
    for each in requests:
        scheduler.add(each)
    while scheduler:
        scheduler.step()
    return requests[-1]


def held_bytes(node):
    tensors = [each for group in (*node.rows, node.snapshots or ()) for each in group]
    return sum(each.untyped_storage().nbytes() for each in tensors) + sum(map(held_bytes, node.children.values()))


@pytest.mark.parametrize(
    ("family", "kv_cache", "changes"),
    [
        ("llama", None, {}),
        ("qwen2", "sym_int4", {}),
        ("mistral", "fp8", {"sliding_window": 75}),
        ("gemma4", None, {}),
        ("gpt-oss", None, {}),
        ("phi3", None, {"original_max_position_embeddings": 150}),
        ("qwen3.5", "sym_int8", {}),
        ("lfm2-biased", None, {}),
    ],
)
def test_the_cache_changes_no_bit(family, kv_cache, changes):
    model = optimize_model(tiny.build(family, **changes), kv_cache=kv_cache)
    cached, plain, chance = scheduler_for(model), scheduler_for(model, 0), random.Random(0)
    texts, reused = [words(140, 0)], 0
    for number in range(24):
        text = chance.choice(texts)
        prompt = text[: chance.choice([len(text), chance.randrange(1, len(text))])] + words(
            chance.randrange(40), number
        )
        if number % 3 == 2:  # It leaves tokens in the cache that were rounded otherwise.
            texts.append(prompt + run(cached, request(prompt, 20, is_repeatable=False)).tokens)
            continue
        got, expected = run(cached, request(prompt)), run(plain, request(prompt))
        assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)
        texts.append(prompt + got.tokens)
        reused += got.cached_tokens
    assert reused > 400 and cached.prefixes.nbytes == held_bytes(cached.prefixes._root)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_the_next_turn_reuses_the_answer_unless_it_must_be_repeatable(family):
    model = tiny.exact(family)[0]
    scheduler, prompt = scheduler_for(model), words(100, 0)
    following = prompt + run(scheduler, request(prompt, 6, is_repeatable=False)).tokens + words(20, 1)
    quick, exact = (run(scheduler, request(following, is_repeatable=each)) for each in (False, True))
    assert (quick.cached_tokens, exact.cached_tokens) == (105, 100)
    assert quick.logprobs == pytest.approx(exact.logprobs, abs=1e-4)


def test_recurrent_state_is_kept_where_a_message_ends_and_where_texts_branch():
    scheduler, system = scheduler_for(optimize_model(tiny.build("qwen3.5"))), words(45, 0)
    run(scheduler, request(system + words(80, 1), message_ends=[45]))
    assert run(scheduler, request(system + words(30, 2))).cached_tokens == 45
    branching = [run(scheduler, request(system[:25] + words(30, seed))).cached_tokens for seed in (3, 4)]
    assert branching == [0, 25]


def test_requests_that_arrive_together_share_their_prefix_and_its_memory():
    scheduler, shared = scheduler_for(optimize_model(tiny.build("llama"))), words(300, 0)
    requests = [request([*shared, 3 + number, *words(30 - number, number)]) for number in range(4)]
    run(scheduler, *requests)
    assert [each.cached_tokens for each in requests] == [0, 300, 300, 300]
    token_bytes = sum(state.token_bytes for state in scheduler.new_states())
    assert scheduler.prefixes.nbytes == token_bytes * (300 + sum(each.length - 301 for each in requests))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_budget_holds_and_the_oldest_text_goes_first(family):
    model = optimize_model(tiny.build(family))
    run(probe := scheduler_for(model), request(words(100, 0)))
    scheduler = scheduler_for(model, budget := probe.prefixes.nbytes * 5 // 2)
    cached = []
    for seed in (0, 1, 0, 2, 0, 3, 0, 1):
        cached.append(run(scheduler, request([3 + seed, *words(99, seed)])).cached_tokens)
        assert held_bytes(scheduler.prefixes._root) == scheduler.prefixes.nbytes <= budget
    assert cached == [0, 0, 83, 0, 83, 0, 83, 0]
    too_long = [run(scheduler, request([9, *words(480, 9)])).cached_tokens for _ in range(2)]
    assert too_long[0] == 0 and too_long[1] > 180 and scheduler.prefixes.nbytes <= budget


def test_many_short_texts_neither_grow_the_cache_nor_push_out_a_long_one():
    scheduler = scheduler_for(optimize_model(tiny.build("llama")))
    run(scheduler, request(words(200, 0)))
    run(scheduler, *(request(words(20, seed), 1) for seed in range(1, 3 * MAX_TEXTS)))
    token_bytes = sum(state.token_bytes for state in scheduler.new_states())
    assert scheduler.prefixes.nbytes <= token_bytes * (203 + 20 * MAX_TEXTS)
    assert run(scheduler, request(words(200, 0))).cached_tokens == 183


@pytest.mark.parametrize("family", ["smolvlm", "gemma3-vision", "qwen2.5-vl", "qwen3-vl", "qwen3.5-vl"])
def test_a_prompt_with_an_image_joins_the_batch_and_is_cached_by_its_pixels(family):
    model, given = tiny.exact(family)[0], tiny.inputs(family)
    given = {name: value[: 16 if value.shape == (48, 48) else 1] for name, value in given.items()}
    for name, value in given.items():
        if value.shape == (1, 21):
            given[name] = torch.cat([value, *[value[:, -7:]] * 4], 1)
    other, scheduler, cached = given | {"pixel_values": -given["pixel_values"]}, scheduler_for(model), []
    for inputs in (given, other, given):
        expected = tiny.greedy(model, inputs, 5, min_new_tokens=0, return_dict_in_generate=True, output_logits=True)
        own = request(inputs["input_ids"][0].tolist(), len(expected.logits), opening=opening_of(model, inputs))
        run(scheduler, request(words(9, 0), 9), own)
        assert own.logprobs == pytest.approx([float(each.log_softmax(-1).max()) for each in expected.logits], abs=1e-4)
        cached.append(own.cached_tokens)
    assert cached == [0, 0, 32]
    tiny.assert_fused(model)
