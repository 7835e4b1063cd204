"""A worker that is forked from a process with a model in it gives that model's answers."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from ipex_lowbit import AutoModelForCausalLM
from ipex_lowbit.backends import verification
from ipex_lowbit.backends.cpu import fork, library
from ipex_lowbit.backends.cpu.isolation import isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
PATIENCE = 60  # Seconds after which a worker counts as hung.


@pytest.fixture(autouse=True)
def two_threads():
    """With one thread OpenMP has no pool, and nothing can hang."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.build("llama", hidden_size=192, intermediate_size=512).save_pretrained(path := tmp_path_factory.mktemp("fork"))
    return path


def in_worker(work):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=lambda: writer.send(work()))
    worker.start()
    writer.close()
    try:
        assert reader.poll(PATIENCE), "the worker hangs"
        return reader.recv()
    finally:
        worker.kill()
        worker.join()


def answer(model):
    return tiny.greedy(model, tiny.text(2, 70), 3).tolist(), torch.get_num_threads()


def parallel_sum():
    return int(torch.ones(1 << 20).sum()), torch.get_num_threads()


@pytest.mark.parametrize("history", ["loaded", "generated", "loaded on another thread"])
def test_a_worker_answers_on_all_its_threads(history, folder, backend):
    def load():
        return AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)

    with ThreadPoolExecutor(1) as other:
        model = other.submit(load).result() if "another" in history else load()
        if history == "generated":
            answer(model)
        tokens, threads = in_worker(lambda: answer(model))
    assert (tokens, threads) == answer(model) and threads == 2
    tiny.assert_fused(model, backend)


def test_a_worker_can_fork_in_turn():
    parallel_sum()
    assert in_worker(lambda: (parallel_sum(), in_worker(parallel_sum))) == ((1 << 20, 2),) * 2


def test_a_pool_that_cannot_be_shut_down_leaves_the_worker_one_thread(monkeypatch):
    monkeypatch.setattr(fork, "_shut_down_pool", lambda runtime: False)
    parallel_sum()
    assert in_worker(parallel_sum) == (1 << 20, 1) and parallel_sum() == (1 << 20, 2)


def test_a_fork_during_another_threads_self_test():
    holding, done = threading.Event(), threading.Event()

    def hold():
        with verification.lock:
            holding.set()
            done.wait()

    with ThreadPoolExecutor(1) as other:
        other.submit(hold)
        holding.wait()
        try:
            assert in_worker(lambda: library._once(library.core.__wrapped__)().level_name) == library.core().level_name
        finally:
            done.set()


def test_a_worker_that_was_forked_before_the_import_can_fork():
    script = f"""
import os, signal, torch

def status_of_child(work):
    if not (child := os.fork()):
        signal.alarm({PATIENCE})
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def worker():
    torch.set_num_threads(1)
    import ipex_lowbit
    return status_of_child(lambda: int(torch.ones(1 << 20).sum()) >> 15)

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
print(status_of_child(worker))
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout.split() == [b"32"]


def test_a_check_leaves_no_thread_whose_locks_a_fork_could_inherit():
    libc, key = ctypes.CDLL(None), ctypes.c_uint()
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0

    def end_slowly():
        assert libc.pthread_setspecific(key, ctypes.c_void_p(200_000)) == 0  # Its destructor sleeps that long.
        return threading.get_native_id()

    assert str(isolated(end_slowly)) not in os.listdir("/proc/self/task")
    libc.pthread_key_delete(key)
