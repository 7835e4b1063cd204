"""Tests a step from token ids to logits, on two sequences of different lengths."""

from types import SimpleNamespace

import torch

from ....spec import Norm, Stack
from ...step import Segment, Step
from ..functions import Core
from ..runner import NativeRunner
from . import reference
from .cases import Case, Inputs, layer_of, linears_of
from .layers import FLOAT_ERROR, run_step
from .samples import Samples, require_close, require_done

_VOCABULARY, _SCALE, _SOFTCAP = 300, 1.5, 2.0
_LENGTHS = (17, 2)


def check(core: Core, samples: Samples) -> None:
    case, what = Case(""), "the step from embedding to logits"
    layer, (head,) = layer_of(case, samples), linears_of(case, samples, (_VOCABULARY, case.width))
    table, norm = samples.uniform(-1, 1, _VOCABULARY, case.width), Norm("rms", samples.uniform(0.5, 1.5, case.width))
    embedding = SimpleNamespace(weight=table, num_embeddings=_VOCABULARY)
    stack = Stack([layer], (), embedding, _SCALE, final_norm=norm, head=head, logit_softcap=_SOFTCAP)
    ids, wanted = samples.integers(0, _VOCABULARY - 1, sum(_LENGTHS)), [3, 16, 18]
    step = Step([Segment(each) for each in _LENGTHS], ids=ids.tolist(), logit_tokens=wanted)
    runner = NativeRunner(stack, core)
    got = run_step(runner, step, what)
    hidden = [
        reference.forward(layer, Inputs(table[None, each] * _SCALE, *[None] * 5), lambda *stored: stored)[0]
        for each in ids.split(list(_LENGTHS))
    ]
    logits = reference.project(head, reference.normalize(norm, torch.cat(hidden)[wanted]))
    require_close(got, (logits / _SOFTCAP).tanh() * _SOFTCAP, FLOAT_ERROR * _SOFTCAP, what)

    struct, got = runner.describe(step)
    best = torch.zeros(len(wanted), dtype=torch.int64)
    struct.best = best.data_ptr()
    require_done(runner.run(struct, 1), what)
    require_close(best, got.argmax(-1), 0, "the search for the largest logit")
