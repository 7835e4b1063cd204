"""The sampler against transformers' processors and `torch.multinomial`, on the same random state."""

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ipex_lowbit import FallbackWarning
from ipex_lowbit.backends import cpu
from ipex_lowbit.engine import Sampler, sampler
from ipex_lowbit.torch_internals import TwisterState


@pytest.mark.parametrize("from_uniforms", [True, False])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (12, 0.8), (50, 0.999), (40, 0), (5000, 0.5)])
def test_it_draws_the_stock_tokens(top_k, top_p, ties, from_uniforms, monkeypatch):
    if not from_uniforms:
        monkeypatch.setattr(sampler, "_exponentials_come_from_uniforms", lambda: False)
    scores = 2 * torch.randn(200, 1000)
    scores = scores.round() if ties else scores
    scores[::3, 20:] = -torch.inf
    last = MinPLogitsWarper(0.02)
    stock = LogitsProcessorList([TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), last])
    one, other = (torch.Generator().manual_seed(1) for _ in range(2))
    ours = Sampler(temperature=0.7, top_k=top_k, top_p=top_p, final_processors=[last], draws=True, generator=one)
    expected = torch.multinomial(stock(None, scores).softmax(-1), 1, generator=other)[:, 0]
    assert ours.choose(scores) == expected.tolist() and torch.equal(one.get_state(), other.get_state())


@pytest.mark.parametrize(
    ("vocabulary", "top_k", "top_p"),
    [(1, 1, 1), (7, 9, 0.9), (312, 1, 1), (1000, 40, 0), (1001, 5000, 0.5), (50_003, 50, 0.9)],
)
@pytest.mark.parametrize("order", ["random", "rising", "negative"])
def test_the_core_draws_the_stock_tokens(order, vocabulary, top_k, top_p, level, monkeypatch):
    assert sampler._can_draw_natively()
    monkeypatch.delattr(Sampler, "_draw")
    stock = LogitsProcessorList([TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)])
    one, other = (torch.Generator().manual_seed(1) for _ in range(2))
    ours = Sampler(temperature=0.7, top_k=top_k, top_p=top_p, draws=True, generator=one)
    for rows in (1, 2, 20, 1):
        scores = torch.randn(rows, vocabulary)
        scores = {"random": scores, "rising": scores.sort().values, "negative": scores - 9}[order]
        scores[1::3, 5:] = -torch.inf
        expected = torch.multinomial(stock(None, scores).softmax(-1), 1, generator=other)[:, 0]
        assert ours.choose(scores) == expected.tolist() and torch.equal(one.get_state(), other.get_state())
        for each in (one, other):  # This uses an odd number of words, and leaves a normal number for later.
            torch.randn(1, generator=each), torch.rand(1, generator=each)


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_ties_are_drawn_as_in_stock(top_p, level):
    stock = LogitsProcessorList([TopKLogitsWarper(12), *[TopPLogitsWarper(top_p)] * (top_p < 1)])
    rows = (4 * torch.randn(100, 1, 1000)).round() / 2
    torch.manual_seed(1)
    expected = [int(torch.multinomial(stock(None, row).softmax(-1), 1)) for row in rows]
    torch.manual_seed(1)
    assert [Sampler(top_k=12, top_p=top_p, draws=True).choose(row)[0] for row in rows] == expected


def test_numbers_that_another_thread_draws_meanwhile_are_not_given_out_again(monkeypatch):
    assert sampler._can_draw_natively()
    core, drawn = cpu.core(), []
    draw = core.draw
    monkeypatch.setattr(core, "draw", lambda *args: drawn.append(torch.rand(5000, dtype=torch.float64)) or draw(*args))
    Sampler(top_k=2, draws=True).choose(torch.randn(1, 100))
    assert not torch.isin(torch.rand(100, dtype=torch.float64), drawn[0]).any()


def test_a_torch_with_another_generator_is_noticed(monkeypatch, untested_paths):
    monkeypatch.setattr(TwisterState, "words_used", property(lambda state: 3, TwisterState.words_used.fset))
    with pytest.warns(FallbackWarning, match="The native draw failed its self-test"):
        assert Sampler(top_k=1, draws=True).choose(torch.eye(3)) == [0, 1, 2]


@pytest.mark.parametrize("bad", [[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3])
def test_scores_that_allow_no_draw(bad):
    with pytest.raises(RuntimeError, match="No token can be drawn"):
        Sampler(top_k=2, draws=True).choose(torch.tensor([bad]))


def test_the_best_token_is_taken_only_where_nothing_could_change_it():
    banning = Sampler(bans=[(range(5), [2])])
    assert banning.accepts([1, 3], 4) and banning.accepts([1, 2], 5) and not banning.accepts([1, 2], 4)
    assert not Sampler(draws=True).accepts([1], 9) and not Sampler(processors=[print]).accepts([1], 9)
