"""Every tiny family on two and on three ranks. pytest collects this file only when it is named."""

import pytest
import tiny
from ranks import Ranks
from sharded_models import compare_family


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request):
    yield (started := Ranks(request.param))
    started.stop()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family(ranks, tmp_path, family):
    for _, report in ranks(compare_family, tmp_path, family):
        assert not any("probe" in reason for reason in report.left_whole.values())
