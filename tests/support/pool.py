"""A pool of real processes in one process group. Starting PyTorch is slow, so tests share it."""

import datetime
import gc
import importlib.util
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.transports import ThroughHost

_groups = {}


class RankFailure(AssertionError):
    pass


class Pool:
    """Runs `function(group, *args)` on some of its ranks. Restarts itself after a failure."""

    def __init__(self, size, device="cpu", env=None, timeout=120, backend=None):
        self.size, self.device, self.env, self.timeout = size, device, env or {}, timeout
        self.backend = backend or ("nccl" if device == "cuda" else "gloo")
        self.pipes = ()

    def run(self, ranks, function, *args, may_die=(), **kwargs):
        """`ranks` is a count, or a list of groups as lists of global ranks. Results by rank."""
        groups = [list(range(ranks))] if isinstance(ranks, int) else ranks
        if not self.pipes:
            self.start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((groups, function, args, kwargs)))

        pending = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results, deadline = {}, time.monotonic() + 60 + 2 * self.timeout
        try:
            while pending:
                if not (ready := wait(list(pending), deadline - time.monotonic())):
                    raise RankFailure(f"ranks {sorted(pending.values())} hang")
                for pipe in ready:
                    rank = pending.pop(pipe)
                    try:
                        failure, results[rank] = pickle.loads(pipe.recv_bytes())
                    except EOFError:
                        failure, results[rank] = rank not in may_die and "it died", None
                    if failure:
                        raise RankFailure(f"rank {rank} failed:\n{failure}")
        except BaseException:
            self.close()
            raise
        return [results[rank] for group in groups for rank in group]

    def through(self, wrapper):
        """These ranks, where each `function` runs as `wrapper(group, function, *args)`."""
        return SimpleNamespace(run=lambda ranks, *call: self.run(ranks, wrapper, *call))

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        self.lifeline, their_lifeline = context.Pipe()
        settings = self.device, self.backend, self.timeout, self.folder.name
        args = self.env, their_lifeline, theirs, *settings
        self.parent = context.Process(target=_fork_ranks, args=args, daemon=True)
        self.parent.start()
        for pipe in (their_lifeline, *theirs):
            pipe.close()

    def close(self):
        if self.pipes:
            self.lifeline.close()
            self.parent.join()
            self.folder.cleanup()
        self.pipes = ()


def _fork_ranks(env, lifeline, pipes, *settings):
    """Imports once for all ranks, and ends them when the pool closes or its process dies."""
    os.environ.update(env, PYTORCH_NVML_BASED_CUDA_CHECK="1")  # Starting CUDA would forbid forks.
    importlib.import_module("torch._dynamo")
    if env.get("TRITON_INTERPRET") and importlib.util.find_spec("triton"):
        _hasten_the_interpreter()
    gc.freeze()  # Or each rank's first collection would copy every page of these imports.
    ranks = []
    for rank, pipe in enumerate(pipes):
        ranks.append(os.fork())
        if not ranks[-1]:
            try:
                for other in pipes[rank + 1 :]:
                    other.close()
                _serve(rank, len(pipes), pipe, *settings)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        pipe.close()
    wait([lifeline])
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(rank, size, pipe, device, backend, timeout, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "the 'hopper' back end")  # Or a broken kernel would pass.
    if device == "cuda":
        if torch.cuda.device_count() > 1:  # Else idle ranks need no context.
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():  # NCCL shares a GPU only between different "hosts".
            os.environ.update(
                NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
    poison_fresh_buffers()
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    while True:
        try:
            groups, function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            result = None
            for members in map(tuple, groups):
                if members not in _groups:
                    _groups[members] = dist.new_group(list(members), timeout)
                    if (device, backend) == ("cuda", "gloo") and rank in members:
                        _groups[members] = ThroughHost(_groups[members])
            for members in map(tuple, groups):
                if rank in members:
                    result = function(_groups[members], *args, **kwargs)
            pipe.send_bytes(pickle.dumps((None, result)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))


def _hasten_the_interpreter():
    """Drops two kinds of work that change no result, and take most of the interpreter's time."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):  # The names below are private.
        return
    # It computes a check for each integer operation, and outside debug mode throws it away.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # It patches the whole language for each call of a device function. Once a launch is enough
    # for each module, whose imports decide what is patched.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def poison_fresh_buffers():
    """Fill uninitialised tensors with NaN, so that reading one shows.

    PyTorch's own switch for this also turns on deterministic mode, which changes the kernels.
    """

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and not (x.requires_grad or torch.compiler.is_compiling()):
                if x.is_floating_point() or x.dtype == torch.uint8:
                    x.fill_(255 if x.dtype == torch.uint8 else torch.nan)  # All ones is NaN too.
            return x

        return poisoned

    torch.Tensor.new_empty = poisoning(torch.Tensor.new_empty)
    torch.Tensor.new_empty_strided = poisoning(torch.Tensor.new_empty_strided)
