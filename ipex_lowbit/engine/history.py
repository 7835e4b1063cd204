"""The token ids of a batch so far."""

import torch
from torch import Tensor


class TokenHistory:
    """A growing rectangle. Its new columns become a tensor only when a processor or a criterion asks for one."""

    def __init__(self, prompt: Tensor) -> None:
        self.device, (self.batch, self.length) = prompt.device, prompt.shape
        self.prompt_length, self._ids = self.length, prompt
        self._pending: list[list[int]] = []
        self.latest: list[int] = []  # The last new column.

    def append(self, column: list[int]) -> None:
        self._pending.append(column)
        self.latest = column
        self.length += 1

    def tensor(self) -> Tensor:
        if self._pending:
            self._ids = torch.cat([self._ids, torch.tensor(self._pending, device=self.device).T], 1)
            self._pending = []
        return self._ids
