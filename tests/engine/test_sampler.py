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

from ipex_lowbit.engine import Sampler, sampler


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


@pytest.mark.parametrize("bad", [[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3])
def test_scores_that_allow_no_draw(bad):
    with pytest.raises(RuntimeError, match="No token can be drawn"):
        Sampler(top_k=2, draws=True).choose(torch.tensor([bad]))


def test_the_best_token_is_taken_only_where_nothing_could_change_it():
    banning = Sampler(banned=[2], min_length=5)
    assert banning.accepts([1, 3], 4) and banning.accepts([1, 2], 5) and not banning.accepts([1, 2], 4)
    assert not Sampler(draws=True).accepts([1], 9) and not Sampler(processors=[print]).accepts([1], 9)
