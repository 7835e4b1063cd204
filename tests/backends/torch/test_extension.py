"""intel-extension-for-pytorch is optional, and is used only where it fits and passes its self-test."""

import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from conftest import use_core

from ipex_lowbit import FallbackWarning
from ipex_lowbit.backends import verification
from ipex_lowbit.backends.torch import extension, ops


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch, untested_paths):
    use_core(monkeypatch, None)


def assert_matches_stock(family):
    model, stock = tiny.exact(family)
    assert tiny.error(tiny.result(model, tiny.text()), tiny.result(stock, tiny.text())) < 2e-5


def test_a_mismatched_version_is_never_imported(monkeypatch):
    monkeypatch.setattr(extension, "installed_version", lambda: "2.1.0")
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", None)  # An import would warn, and so fail this.
    assert extension.functional.__wrapped__() is None


def test_ops_are_used_after_their_self_test(monkeypatch):
    calls = []

    def rotary_embedding(q, k, sin, cos, rotary_dim, rotary_half):
        calls.append(len(q))
        return [ops.rotate(each[None], cos[None], sin[None])[0] for each in (q, k)]

    stand_in = SimpleNamespace(
        rms_norm=lambda x, weight, eps: x * weight, fast_layer_norm=F.layer_norm, rotary_embedding=rotary_embedding
    )
    monkeypatch.setattr(extension, "functional", lambda: stand_in)
    assert_matches_stock("phi")
    assert calls == [6, *[21, 17, 13] * 2]  # The self-test, and then the real tokens of each row.
    with pytest.warns(FallbackWarning, match="rms norm.*self-test"):
        assert_matches_stock("llama")


@pytest.mark.skipif(not extension.functional(), reason="needs intel-extension-for-pytorch beside its own torch")
def test_the_real_extension():
    for family in ("llama", "phi"):
        assert_matches_stock(family)
    assert len(verification.verdicts) == 4 and not verification.failures(torch.device("cpu"))
