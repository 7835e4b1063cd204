"""Recurrent states, lent by transformers' own cache layer and given back to it.

Between calls the stock layer holds the memory. So beams, drafts and `crop` work on it, or are refused, as in stock.
"""

from typing import Any

import torch

from ..errors import Unsupported
from ..spec import Recurrent
from ..state import RecurrentState
from ..transformers_internals import Cache, LinearAttentionLayer


class RecurrentView:
    """One state for each row of a cache's layer. Making it changes nothing in the cache."""

    def __init__(
        self, cache: Any, op: Recurrent, device: torch.device, lengths: list[int], tokens: int | None = None
    ) -> None:
        """The states count on from `lengths`. `tokens` is the size of the one step that they will take, if known."""
        layers = getattr(cache, "layers", ())
        if (
            op.layer_idx is None
            or op.layer_idx >= len(layers)
            or type(layers[op.layer_idx]) is not LinearAttentionLayer
        ):
            raise Unsupported("the cache has no plain linear-attention layer for it")
        if getattr(type(cache), "update_conv_state", None) is not Cache.update_conv_state or cache.offloading:
            raise Unsupported(f"the cache is an offloaded or custom one ({type(cache).__name__})")
        self.layer, self.op, self.has_matrices = layers[op.layer_idx], op, op.matrix_shape[0] > 0
        self.states = [RecurrentState(op, device, self._snapshots_to_keep(tokens), length) for length in lengths]
        if self.layer.has_previous_state[0]:
            self._fill_states(device)

    @property
    def columns(self) -> int:
        return int(self.layer.cumulative_length_linear)

    def _snapshots_to_keep(self, tokens: int | None) -> int:
        if not self.layer.record_past:
            return 1
        if tokens is None:
            raise Unsupported("the cache records the past of its recurrent layers")
        return min(tokens, self.layer.recurrent_states_to_keep + 1) if self.has_matrices else tokens

    def _fill_states(self, device: torch.device) -> None:
        op, batch = self.op, len(self.states)
        inputs, matrices = self.layer.conv_states[0][..., -op.taps :], self.layer.recurrent_states[0]
        fits = inputs.shape[:2] == (batch, op.channels) and inputs.device == device
        if not fits or (self.has_matrices and getattr(matrices, "shape", None) != (batch, *op.matrix_shape)):
            raise ValueError(
                f"The cache holds a convolution state of shape {tuple(inputs.shape)} on {inputs.device}, but this call "
                f"has batch size {batch} and {op.channels} channels on {device}: it belongs to another model or batch."
            )
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (inputs, matrices)):
            raise Unsupported("gradients are required")
        for row, state in enumerate(self.states):
            own_inputs, own_matrices = state.snapshot()
            own_inputs[op.taps - inputs.shape[2] :] = inputs[row].T
            if self.has_matrices:
                own_matrices.copy_(matrices[row])

    def give_back(self, columns: int, dtype: torch.dtype) -> None:
        """Writes the states into the cache, once they have counted their share of that many new columns."""
        kept = range(1 - min(self.states[0].keep, columns), 1)
        snapshots = [[state.snapshot(ahead) for state in self.states] for ahead in kept]
        first, *later = (torch.stack([inputs for inputs, _ in rows]) for rows in snapshots)
        new_inputs = torch.cat([first, *(each[:, -1:] for each in later)], 1)[:, -columns:]
        self.layer.update_conv_state(new_inputs.mT.to(dtype), conv_kernel_size=self.op.taps)
        self.layer.cumulative_length_linear.add_(columns - new_inputs.shape[1])
        if self.has_matrices:
            self.layer.update_recurrent_state([torch.stack([matrices for _, matrices in rows]) for rows in snapshots])
