"""Tests a step from token ids to logits, on two sequences of different lengths."""

from types import SimpleNamespace

import torch

from ....spec import Norm, Stack
from ...step import Segment, Step
from ..functions import Core
from ..runner import NativeRunner
from . import reference
from .cases import Case
from .layers import FLOAT_ERROR, run_step
from .parts import Inputs, layer_of, linears_of
from .samples import Samples, require_close, require_done

_VOCABULARY, _SCALE, _SOFTCAP, _DIVISOR = 300, 1.5, 2.0, 0.8
_LENGTHS = (17, 2)


def check(core: Core, samples: Samples) -> None:
    case, what = Case(""), "the step from embedding to logits"
    layer = layer_of(case, samples).with_attention(rope=None)
    (head,) = linears_of(case, samples, (_VOCABULARY, case.width))
    table, norm = samples.uniform(-1, 1, _VOCABULARY, case.width), Norm("rms", samples.uniform(0.5, 1.5, case.width))
    embedding = SimpleNamespace(weight=table, num_embeddings=_VOCABULARY)
    stack = Stack([layer], (), embedding, _SCALE, torch.float32, norm, head, _SOFTCAP, _DIVISOR, adds_positions=True)
    places = samples.uniform(-1, 1, max(_LENGTHS), case.width)
    ids, wanted = samples.integers(0, _VOCABULARY - 1, sum(_LENGTHS)), [3, 16, 18]
    step = Step(
        [Segment(each, rotaries=((places, places),)) for each in _LENGTHS], ids=ids.tolist(), logit_tokens=wanted
    )
    runner = NativeRunner(stack, core)
    got = run_step(runner, step, what)
    hidden = [
        reference.forward(layer, Inputs(table[None, each] * _SCALE + places[: len(each)]), lambda *stored: stored)[0]
        for each in ids.split(list(_LENGTHS))
    ]
    logits = reference.project(head, reference.normalize(norm, torch.cat(hidden)[wanted])) / _DIVISOR
    require_close(got, (logits / _SOFTCAP).tanh() * _SOFTCAP, FLOAT_ERROR * _SOFTCAP, what)

    struct, got = runner.describe(step)
    best = torch.zeros(len(wanted), dtype=torch.int64)
    struct.best = best.data_ptr()
    require_done(runner.run(struct, 1), what)
    require_close(best, got.argmax(-1), 0, "the search for the largest logit")
