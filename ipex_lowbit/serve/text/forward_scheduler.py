"""Takes turns among requests to a model that the engine does not serve."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...engine import Request, TokenHistory
from ...hf.generation.stepwise import Inputs, forward_steps


class ForwardScheduler:
    """It is used like the engine's scheduler, but each token is one forward of the model, and no prefix is kept."""

    prefixes = None

    def __init__(self, model: Any, max_running: int) -> None:
        self.model, self.max_running = model, max_running
        self.waiting: dict[Request, Inputs] = {}
        self.running: dict[Request, Iterator[tuple[TokenHistory, Tensor]]] = {}

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request, inputs: Inputs | None) -> None:
        self.waiting[request] = inputs or {"input_ids": torch.tensor([request.prompt])}

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self.running.pop(request, None)

    def step(self) -> None:
        if self.waiting and len(self.running) < self.max_running:
            inputs = self.waiting.pop(request := next(iter(self.waiting)))
            self.running[request] = forward_steps(self.model, inputs, request.check_wanted)
        for request, steps in list(self.running.items()):
            try:
                history, logits = next(steps)
                request.tokens += request.sampler.choose(request.sampler.scores(history, logits))
                history.append(request.tokens[-1:])
                if request.is_finished(history):
                    self.remove(request)
            except Exception as error:
                assert request.on_error is not None
                self.remove(request)
                request.on_error(error)
