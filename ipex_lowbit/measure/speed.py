"""Times `generate()` as a user calls it, on fresh random prompts, with the contenders taking turns."""

import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from ..backends import cpu
from ..backends.cpu.memory import empty_weight
from ..hf.adapter import add_adapter
from ..hf.auto import AutoModelForCausalLM
from ..nn.weight import PackedWeight
from ..report import explain

Key = TypeVar("Key")


def peak_memory() -> int:
    """The most resident memory that this process has had, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the parent's peak too.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _random_prompt(model: Any, batch: int, tokens: int) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, tokens)).to(model.device)


def _generate(model: Any, ids: torch.Tensor, tokens: int, **options: Any) -> float:
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids), **options}
    return seconds(lambda: model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **options).cpu())


def prefill_rate(model: Any, tokens: int = 512) -> float:
    """Prompt tokens per second, up to the first new token."""
    return tokens / _generate(model, _random_prompt(model, 1, tokens), 1)


def decode_rate(model: Any, tokens: int = 64, batch: int = 1, depth: int = 0, **options: Any) -> float:
    """New tokens per second over a whole call, after a one-token prompt that follows `depth` cached tokens."""
    ids = _random_prompt(model, batch, depth + 1)
    if depth:
        with torch.no_grad():
            options["cache"] = model(ids[:, :-1], logits_to_keep=1).cache
    return batch * tokens / _generate(model, ids, tokens, **options)


def take_turns(contenders: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, list[float]]:
    """Each contender's results. The order reverses every round, so that drift in the machine favours nobody."""
    results: dict[Key, list[float]] = {key: [] for key in contenders}
    for number in range(rounds):
        for key in list(contenders)[:: -1 if number % 2 else 1]:
            results[key].append(contenders[key]())
    return results


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


class Limits:
    """What the machine can do at best, by the native core's bare loops."""

    def __init__(self, threads: int) -> None:
        core = cpu.core()
        if core is None:
            raise ValueError("Measuring the machine's limits needs the native core.")
        self.core, self.threads, self.memory = core, threads, empty_weight((1 << 30,)).fill_(1)

    def bytes_per_second(self) -> float:
        return statistics.median(
            self.core.read_rate(self.threads, self.memory.data_ptr(), self.memory.nbytes) for _ in range(9)
        )

    def multiply_adds_per_second(self) -> float:
        return statistics.median(self.core.multiply_rate(self.threads) for _ in range(9))


class TokenWork(NamedTuple):
    layer_multiplies: float  # The multiply-adds of the layers' matrices.
    head_multiplies: float
    weight_bytes: float


def token_work(model: Any) -> TokenWork:
    """What one token of a language model needs. It looks up one row of the embedding, and visits some experts."""
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    visits = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    layers = [
        (weight, visits / len(weight) if visits and weight.ndim == 3 and "experts" in name else 1)
        for name, weight in model.base_model.named_parameters()
        if weight.ndim > 1 and weight is not embedding
    ]
    return TokenWork(
        sum(share * weight.numel() for weight, share in layers),
        head.numel(),
        sum(
            share * (weight.matrix if isinstance(weight, PackedWeight) else weight).nbytes
            for weight, share in [*layers, (head, 1)]
        ),
    )


class Load(NamedTuple):
    seconds: float
    peak_bytes: int  # The peak of resident memory, less what the imports take.
    weight_bytes: int
    token: TokenWork
    backend: str
    warnings: list[tuple[str, type[Warning]]]


_model: Any = None  # In a worker process.


def _load(name: str, threads: int, adapter: str | None, options: dict[str, Any]) -> Load:
    global _model
    torch.set_num_threads(threads)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        _model = AutoModelForCausalLM.from_pretrained(name, **options)
    work = token_work(_model)
    if adapter is not None:
        add_adapter(_model, adapter)
    took, peak, report = time.perf_counter() - start, peak_memory() - before, explain(_model)
    backend = report.backend if report.formats else "stock"
    return Load(took, peak, report.weight_bytes, work, backend, [(str(each.message), each.category) for each in caught])


def _measure(function: Callable[..., float], args: tuple[Any, ...], options: dict[str, Any]) -> float:
    result = function(_model, *args, **options)
    if calls := explain(_model).fallback_calls:
        raise ValueError(f"{calls} block calls took the stock forward, so this is not the speed of the fast path.")
    return result


class Worker(ProcessPoolExecutor):
    """One model in a process of its own, so that its memory can be told from the others'."""

    def __init__(self, name: str, threads: int, adapter: str | None = None, **options: Any) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        try:
            self.load = self.submit(_load, name, threads, adapter, options).result()
            for message, category in self.load.warnings:
                warnings.warn(message, category, stacklevel=2)
        except BaseException:
            self.shutdown()
            raise

    def measure(self, function: Callable[..., float], *args: Any, **options: Any) -> float:
        return self.submit(_measure, function, args, options).result()

    def warm_up(self) -> None:
        self.measure(prefill_rate, 32)
        self.measure(decode_rate, 4)
