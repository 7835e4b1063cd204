"""Requests join and leave between steps, and none of them notices another."""

import random

import pytest
import tiny
import torch

from ipex_lowbit import optimize_model
from ipex_lowbit.engine import Engine, Request, Sampler, Scheduler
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
    seen, step = [], Engine.step
    monkeypatch.setattr(
        Engine,
        "step",
        lambda self, feeds, **options: seen.append([len(each.ids) for each in feeds]) or step(self, feeds, **options),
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
