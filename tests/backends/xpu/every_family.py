"""Every family through the Triton kernels. The interpreter is too slow for CI, so `.ci/check-gpu` names this file."""

import pytest
import tiny
from test_fused import check_decoder, check_forward

pytestmark = pytest.mark.usefixtures("with_triton")


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_decoding(family, device):
    check_decoder(family, device)


@pytest.mark.parametrize(
    "family", [*tiny.TOWERS, *tiny.ENCODERS, "mllama", "qwen2.5-vl", "qwen3.5-moe", "gemma4", "whisper"]
)
def test_a_padded_batch(family, device):
    check_forward(family, device)
