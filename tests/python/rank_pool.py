"""Real processes, joined over loopback, that run a test's functions together."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# Only a broken run ever waits this long.
PATIENCE = timedelta(minutes=5)

# CPU ranks are forked from one process that has imported these. Optimisers and checkpoints import the last.
multiprocessing.set_forkserver_preload(["moekit.train_bench._commands", "peft", "pytest", "torch._dynamo"])


class RankPool:
    """Starts its ranks when first needed, and again after a failure, which may have left them out of step."""

    def __init__(self, size, backend="gloo", *, gpu=False):
        # An import may have touched CUDA, which does not survive a fork.
        self.context = multiprocessing.get_context("spawn" if gpu else "forkserver")
        self.size = size
        self.backend = backend
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def run(self, function, *arguments, answering=None):
        """The results of `function(rank, *arguments)` on the first `answering` ranks; by default all."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function, arguments))
            return self._collect(self.pipes[:answering])
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = self.context.Pipe()
            arguments = (theirs, rank, self.size, self.backend, f"{self.folder.name}/store")
            process = self.context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def _collect(self, pipes):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, PATIENCE.total_seconds())
            assert ready, f"no answer from ranks {[pipes.index(pipe) for pipe in waiting]}"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert failure is None, f"rank {pipes.index(pipe)}: {failure}"
        return [results[pipe] for pipe in pipes]


def _serve(pipe, rank, size, backend, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # With more ranks than cores, Gloo's socket thread would preempt the holder of a lock, and spin on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(backend, f"file://{store}", PATIENCE, size, rank)
    # A rank that is quick to die must not find another still connecting.
    dist.barrier()
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(rank, *arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
