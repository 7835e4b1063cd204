"""A block as one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...spec import Block
from ..call import FloatTensor, LayerCall
from ..torch.block import TorchBlock
from . import abi, library, structs
from .linear import linear


class NativeBlock(TorchBlock):
    """Runs on the memory of the block's own tensors, so that a change of their values shows at once."""

    def __init__(self, block: Block, floats: Sequence[FloatTensor] = ()) -> None:
        super().__init__(block)
        core = library.core()
        assert core is not None
        self.function, self.struct, self.floats = core.block, structs.block(block), floats

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return torch.cat([linear(each, x) for each in linears], -1)

    def __call__(self, call: LayerCall) -> Tensor:
        if torch._C._get_tracing_state():
            raise Unsupported("the model is being traced")
        arguments, y = structs.call(call)
        abi.run_block(self.function, self.struct, arguments)
        if not all(each.is_in_place() for each in self.floats):
            raise Unsupported("its weights moved during the call")
        if call.cache is not None:
            call.cache.commit(call.new_keys)
        return y
