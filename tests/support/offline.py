"""Compiles the GPU kernels without a GPU, through their real launch code.

    python -m tests.support.offline hopper 128 128 [folder for the SASS]

prints registers, spills and shared memory for a back end and head sizes. Run it after every edit.
"""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from ring_flash_attn.kernels import backends
from ring_flash_attn.kernels.hopper import binding as hopper_binding
from ring_flash_attn.kernels.interface import Operands, Scoring
from ring_flash_attn.kernels.launch import Card, Ref
from ring_flash_attn.kernels.tables import Tables
from ring_flash_attn.kernels.triton import binding
from ring_flash_attn.planning.spans import Block, Queries
from ring_flash_attn.planning.spec import Shape
from tests.support.sass import overwritten_operands

# The KiB of shared memory that a program may use, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Report(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    warnings: list  # Serialised wgmma, an ignored setmaxnreg, or an overwritten operand.
    sass: str


@contextlib.contextmanager
def compiling(capability, multiprocessors=1):
    """Launches on CPU tensors compile their kernel into the yielded list, and do not run it.

    Triton's launcher is the real one, but for its part in C, which is `driver.active.utils`.
    """
    kernels, run = [], JITFunction.run
    backends.load("hopper")  # Its modules are patched below.
    for cached in (hopper_binding._taking_maps, hopper_binding._expand):  # They hold the driver.
        cached.cache_clear()
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Kernels are cached by device.
    card = Card(divmod(capability, 10), multiprocessors, SHARED_MEMORY[capability] * 1024)

    def compile_only(self, *args, **kwargs):
        assert "enable_fp_fusion" in kwargs, f"{self} takes a default that differs between Tritons"
        kernels.append(run(self, *args, **{**kwargs, "warmup": True}))
        return kernels[-1]

    launcher = property(lambda kernel: nvidia.CudaLauncher(kernel.src, kernel.metadata))
    in_c = {"compile_module_from_src": lambda **_: driver.utils, "PyKernelArg": dict}

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(nvidia, create=True, library_dirs=list, **in_c))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        stack.enter_context(mock.patch.object(binding, "_compiled", {}))
        stack.enter_context(mock.patch.object(CompiledKernel, "run", launcher))
        for name, module in list(sys.modules.items()):
            for function, value in (("card", card), ("raw_stream", 0)):
                if name.startswith("ring_flash_attn.kernels") and hasattr(module, function):
                    stack.enter_context(mock.patch.object(module, function, lambda _, x=value: x))
        yield kernels


def ref(dtype, *shape):
    return Ref("", dtype, shape, torch.empty(shape, device="meta").stride())


def bind_step(
    backend, head_dim, v_head_dim, dtype, device="cpu", step="later", tokens=256, **features
):
    """Compiles a forward and a backward, as the "only", the "first" or a "later" stage."""
    token, tables, single = np.arange(tokens), Tables(torch.device(device)), torch.float32
    causal = Queries(token, 0 * token, token, 0 * token, token + 1)
    block = Block(causal, token, causal.among(token))
    given = {"slopes": ref(single, 1, 2, tokens), "sinks": ref(single, 2)}
    scoring = Scoring(0.1, **features)._replace(
        **{n: x for n, x in given.items() if features.get(n)}
    )
    scoring = scoring._replace(seed=ref(torch.int64, 1) if scoring.dropout_p else None)

    result = dtype if step == "only" else single
    q, v = (ref(dtype, 1, tokens, 2, n) for n in (head_dim, v_head_dim))
    finished = backend.finishes_dq(Shape(2, 2, head_dim, v_head_dim), scoring)
    dq = ref(result if finished else single, 1, tokens, 2, head_dim)
    dk, dv = (ref(result, 1, tokens, 2, n) for n in (head_dim, v_head_dim))
    lse, state = (
        ref(t, 1, 2, tokens) for t in (single, single if step == "only" else torch.float64)
    )
    backend.forward(Operands(q, q, v, dv, state), block, scoring, tables, carry=step == "later")
    x = Operands(q, q, v, dv if scoring.dropout_p else v, lse, v, None, lse, dq, dk, dv)
    backend.delta(x if dq.dtype == single else x._replace(dq=None))
    backend.backward(x, block, scoring, tables)


def compile_step(backend, head_dim, v_head_dim, dtype, capability=90, **options):
    with compiling(capability) as kernels:
        bind_step(backends.load(backend), head_dim, v_head_dim, dtype, **options)
    return kernels


def disassemble(kernel):
    command = triton.knobs.nvidia.nvdisasm.path, "-c", kernel.metadata_group[f"{kernel.name}.cubin"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def inspect(kernel):
    """Triton discards the log of ptxas, so it assembles the PTX again, with the same flags.

    The two cubins cannot be compared: ptxas orders some instructions differently on every run.
    """
    target, knobs = kernel.metadata.target, triton.knobs.nvidia
    with knobs.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        knobs.dump_ptxas_log = True
        CUDABackend(target).make_cubin(kernel.asm["ptx"], {}, kernel.metadata, target.arch)
    log, sass = printed.getvalue(), disassemble(kernel)
    return Report(
        kernel.name,
        int(re.search(r"Used (\d+) registers", log)[1]),
        int(re.search(r"(\d+) bytes spill stores", log)[1]),
        kernel.metadata.shared,
        [line for line in log.splitlines() if "Performance Loss" in line or "warning" in line]
        + overwritten_operands(sass),
        sass,
    )


def idle_barriers(kernel):
    """Those that are only initialised. Triton gives their memory to something else, which the card
    overwrites with a barrier's state when it switches to another process."""
    lines = [x.partition(" loc(")[0] for x in kernel.asm["ttgir"].splitlines()]
    text, setting_up = "\n".join(lines), "local_alloc|memdesc_index|init_barrier"
    used = {name for x in lines if not re.search(setting_up, x) for name in re.findall(r"%\w+", x)}
    used |= {
        whole for x, whole in re.findall(r"(%\w+) = ttg.memdesc_index (%\w+)", text) if x in used
    }
    return set(re.findall(r"(%\w+) = ttg.local_alloc .*xi64", text)) - used


if __name__ == "__main__":
    backend, size, v_size, *folder = sys.argv[1:]
    for report in map(inspect, compile_step(backend, int(size), int(v_size), torch.bfloat16)):
        print(
            f"{report.name:17}{report.registers:4} registers at launch, {report.spilled} B spilled,"
            f" {report.shared} B shared",
            *report.warnings,
        )
        for path in folder:
            Path(path, f"{report.name}.sass").write_text(report.sass)
