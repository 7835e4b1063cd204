"""Processes that stand in for those of `torchrun`. They start once, and run one test function after another."""

import functools
import multiprocessing
import os
import socket
import traceback
import warnings
from multiprocessing import connection

import torch
import transformers
from transformers.distributed import DistributedConfig

from ipex_lowbit import FallbackWarning
from ipex_lowbit.backends.cpu import library

PATIENCE = 240  # A call that takes this many seconds counts as a hang.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def rank():
    return int(os.environ["RANK"])


def sharded():
    """The argument that shards a load over all ranks."""
    return {"distributed_config": DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))}


def _serve(pipe, environment, core):
    os.environ.update(environment)
    library.PATH = core
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    # transformers makes six process groups for each load and frees none, and their idle threads would pile up.
    torch.distributed.init_device_mesh = functools.cache(torch.distributed.init_device_mesh)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", FallbackWarning)
                pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def _start(self):
        context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        context.set_forkserver_preload(["ipex_lowbit"])
        shared = {"WORLD_SIZE": self.size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for number in range(self.size):
            own = shared | {"RANK": number, "LOCAL_RANK": number, "GLOO_SOCKET_IFNAME": "lo"}
            ours, theirs = context.Pipe()
            arguments = (theirs, {name: str(value) for name, value in own.items()}, library.PATH)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(2)
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def __call__(self, function, *arguments, survivors=None):
        """Returns each rank's result, which holds no tensors. After a failure, the next call starts new processes."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        waiting, results = self.pipes[:survivors], {}
        try:
            while len(results) < len(waiting):
                ready = connection.wait([each for each in waiting if each not in results], PATIENCE)
                assert ready, "The ranks hang."
                results[ready[0]], failure = ready[0].recv()
                assert not failure, f"Rank {waiting.index(ready[0])} failed:\n{failure}"
        except BaseException:
            self.stop()
            raise
        if survivors is not None:
            self.stop()
        return [results[each] for each in waiting]
