"""Requests join and leave between steps, and none of them notices another."""

import random

import pytest
import tiny
import torch

from ipex_lowbit import optimize_model
from ipex_lowbit.engine import DecodeBatch, Opening, Request, Sampler, Scheduler
from ipex_lowbit.fusion.model import model_plan


def request(length, new=6):
    prompt = tiny.text(1, length)["input_ids"][0].tolist()
    return Request(prompt, Sampler(), lambda history: history.length == length + new, wants_logprobs=True)


def scheduler_for(family="qwen2", **options):
    plan = model_plan(optimize_model(tiny.build(family), kv_cache="sym_int8"))
    return Scheduler(plan.engine, plan.new_states, **options)


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens of each sequence in each step."""
    seen, run = [], Scheduler._run
    monkeypatch.setattr(
        Scheduler, "_run", lambda self, batch: seen.append([len(each.chunks[0]) for each in batch]) or run(self, batch)
    )
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_change_no_bit(seed):
    scheduler, lengths, chance = (
        scheduler_for(max_running=4, tokens_per_step=40),
        (90, 1, 17, 5, 41, 300, 2),
        random.Random(seed),
    )
    expected = [request(each) for each in lengths]
    for each in expected:
        scheduler.add(each)
        while scheduler:
            scheduler.step()
    requests = [request(each) for each in lengths]
    waiting = chance.sample(requests, len(requests))
    while waiting or scheduler:
        if waiting and chance.random() < 0.5:
            scheduler.add(waiting.pop())
        scheduler.step()
    assert [(each.tokens, each.logprobs) for each in requests] == [(each.tokens, each.logprobs) for each in expected]
    assert all(each.finished and len(each.tokens) == 6 for each in requests)


def test_a_long_prompt_holds_up_no_running_request(steps):
    scheduler, short, long = scheduler_for(tokens_per_step=50), request(3, 20), request(200, 1)
    scheduler.add(short)
    assert scheduler.step() == [short]
    scheduler.add(long)
    assert [scheduler.step() for _ in range(5)] == [[short]] * 3 + [[short, long], [short]]
    assert steps == [[3], *[[1, 50]] * 4, [1]]


def test_requests_wait_for_a_place_and_can_be_removed(steps):
    scheduler, requests = (
        scheduler_for(max_running=2, tokens_per_step=20),
        [request(each, 3) for each in (8, 9, 10, 11)],
    )
    for each in requests:
        scheduler.add(each)
    scheduler.step()
    scheduler.remove(requests[0])
    scheduler.remove(requests[2])
    while scheduler:
        scheduler.step()
    assert steps == [[8, 9], [1, 11], [1, 1], [1]] and [len(each.tokens) for each in requests] == [1, 3, 0, 3]
    assert scheduler.step() == []


def test_a_step_that_is_interrupted_loses_nothing(monkeypatch):
    scheduler, pair = scheduler_for(tokens_per_step=20), [request(50, 20), request(50, 20)]
    scheduler.add(pair[0])
    while scheduler:
        scheduler.step()
    scheduler.add(pair[1])

    def interrupt():
        raise KeyboardInterrupt

    while scheduler:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                scheduler.engine, "weights_in_place", interrupt
            )  # The kernels have written their keys by now.
            scheduler.step()
        scheduler.step()
    assert torch.equal(*(torch.tensor(each.logprobs) for each in pair))


def finish(scheduler, *requests):
    for each in requests:
        scheduler.add(each)
    while scheduler:
        scheduler.step()
    return [each.tokens for each in requests]


def test_a_short_prompt_overtakes_a_long_one_but_cannot_starve_it(steps):
    scheduler = scheduler_for(tokens_per_step=50)
    finish(scheduler, request(200, 1), *(request(40, 1) for _ in range(3)))
    assert steps == [[40], [50], [40], [50], [40], [50], [50]]


def test_steady_decoding_describes_its_batch_once(monkeypatch):
    made, make = [], DecodeBatch.__init__
    monkeypatch.setattr(DecodeBatch, "__init__", lambda *args: made.append(len(args[2])) or make(*args))
    finish(scheduler_for(), request(5, 30), request(6, 10))
    assert made == [2, 1]


def test_requests_that_outgrow_their_memory_take_turns():
    model = tiny.exact("llama")[0]
    plan, lengths = model_plan(model), (30, 31, 32)
    expected = finish(Scheduler(plan.engine, plan.new_states), *(request(each, 60) for each in lengths))
    scheduler, requests = Scheduler(plan.engine, plan.new_states), [request(each, 60) for each in lengths]
    scheduler.state_bytes, counts = scheduler.state_size(130), []
    for each in requests:
        scheduler.add(each)
    while scheduler:
        scheduler.step()
        counts.append(len(scheduler.running))
        assert sum(each.length - 1 for each in scheduler.running) <= 130
    assert counts[0] == 3 and counts[20] == 2 and [each.tokens for each in requests] == expected


@pytest.mark.parametrize("where", ["sampler", "criterion", "opening"])
def test_a_request_that_fails_harms_no_other(where):
    def fail(*args):
        raise ArithmeticError

    scheduler, errors, bad = scheduler_for(), [], request(9)
    expected = finish(scheduler, request(8), request(10))
    if where == "sampler":
        bad.sampler.processors = [lambda ids, scores: fail() if ids.shape[1] > 11 else scores]
    elif where == "criterion":
        bad.is_finished = fail
    else:
        bad.opening = Opening(4, -1, fail)
    bad.on_error = errors.append
    assert finish(scheduler, request(8), bad, request(10))[::2] == expected
    assert [type(each) for each in errors] == [ArithmeticError] and not bad.finished
