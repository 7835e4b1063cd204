"""The ranks' cuts of a packed weight hold the very values of the whole, each once."""

import itertools

import pytest
import torch

from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.matrix import PackedMatrix, scale_shapes
from ipex_lowbit.formats.slicing import column_block, take_columns
from ipex_lowbit.nn.cuts import Cut
from ipex_lowbit.nn.slots import Layout
from ipex_lowbit.quantize.shard_plan import share_of

ROWS, COLS = 70, 2 * 256 + 40


def packed_weight(format, layout):
    shapes = scale_shapes(format, layout.cols, layout.groups)
    scales = {name: torch.rand(shape) + 0.5 for name, shape in shapes.items()}
    data = format.quantize(torch.randn(layout.rows, layout.cols))
    return layout.weight(PackedMatrix(format, layout.cols, data, scales), torch.float32)


@pytest.mark.parametrize("experts", [None, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_cuts_keep_every_value(name, experts):
    format = FORMATS[name]
    layout = Layout(experts * 80, COLS, False, (experts, ROWS), experts) if experts else Layout(ROWS, COLS, False, None)
    weight = packed_weight(format, layout)
    whole = weight.plain()
    for axis, count, unit in (("outputs", ROWS, 14), ("outputs", ROWS, 32), ("inputs", COLS, column_block(format))):
        dim, total = -2 if axis == "outputs" else -1, torch.zeros_like(whole)
        for rank in range(2):
            cut = Cut(axis, count, (share_of(count, unit, rank, 2),))
            part = cut.of_packed(weight, layout).plain()
            assert torch.equal(part, cut.of_matrix(whole))
            total += cut.spread(part, dim)
        assert torch.equal(total, whole)


def test_a_block_is_not_cut():
    format = FORMATS["sym_int4"]
    with pytest.raises(ValueError, match="multiples of 32"):
        take_columns(format, format.quantize(torch.randn(16, 64)), 64, range(40), range(40))


def test_shares_cover_everything_once_and_are_padded_alike():
    for count, unit, size in itertools.product(range(1, 30), (1, 2, 4), range(2, 9)):
        spans = [share_of(count, unit, rank, size) for rank in range(size)]
        assert [each for span in spans for each in span.own] == list(range(count))
        assert all(span.window.start <= span.own.start <= span.own.stop <= span.window.stop for span in spans)
        assert count % unit or {len(span.window) for span in spans} == {-(-count // unit // size) * unit}
