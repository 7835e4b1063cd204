"""The core runs on torch's own threads. The tests of a wheel include this file, so it uses no fixtures of the suite."""

import time

import psutil
import pytest
import torch

from ipex_lowbit import FallbackWarning
from ipex_lowbit.backends.cpu import library, openmp


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def seconds_by_thread():
    return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}


def test_the_core_works_on_the_threads_that_torch_started():
    core = library.core()
    torch.ones(1 << 22).sum()
    time.sleep(0.5)  # Idle threads spin for 0.2 s, which must not pass for work.
    before, start = seconds_by_thread(), time.thread_time()
    while time.thread_time() < start + 0.5:
        core.multiply_rate(3)
    after = seconds_by_thread()
    assert after.keys() <= before.keys()
    assert sum(after[each] - before[each] > 0.1 for each in after) == 3


def test_a_torch_without_openmp_is_reported(monkeypatch):
    library.core()
    monkeypatch.setattr(openmp, "torch_runtime", lambda: None)
    with pytest.warns(FallbackWarning, match="one thread"):
        assert library.core.__wrapped__() is library.core()
