"""Compiles the GPU kernels without a GPU, through their real launch code.

    python tests/offline.py hopper 128 128 [folder for the SASS]

prints registers, spills and shared memory for a back end and head sizes. Run it after every edit.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

from ring_flash_attn import Layout
from ring_flash_attn.kernels.backends import _load
from ring_flash_attn.kernels.interface import Saved, Scoring
from ring_flash_attn.kernels.launch import Card
from ring_flash_attn.planning.plans import plan
from ring_flash_attn.planning.spans import Window

# The KiB of shared memory that a program may use, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Report(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    warnings: list  # When ptxas serialises wgmma or ignores setmaxnreg, only its log says so.
    sass: str


@contextlib.contextmanager
def compiling(capability, multiprocessors=1):
    """Launches on CPU tensors compile their kernel into the yielded list, and do not run it."""
    kernels, run = [], JITFunction.run
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Kernels are cached by device.
    card = Card(divmod(capability, 10), multiprocessors, SHARED_MEMORY[capability] * 1024)

    def compile_only(self, *args, **kwargs):
        kernels.append(run(self, *args, **{**kwargs, "warmup": True}))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        for name, module in list(sys.modules.items()):
            if name.startswith("ring_flash_attn.kernels") and hasattr(module, "card"):
                stack.enter_context(mock.patch.object(module, "card", lambda _: card))
        yield kernels


def launch_step(backend, size, v_size, dtype, device="cpu", step="later", tokens=256, **features):
    """A forward and a backward, as the "only", the "first" or a "later" step of a ring."""
    block = plan(Layout.contiguous(tokens, 1), 0, Window.of(True), "ring").own
    q, k, v, dout = (
        torch.zeros(1, tokens, heads, n, dtype=dtype, device=device)
        for heads, n in ((2, size), (2, size), (2, v_size), (2, v_size))
    )
    out, dk, dv = (x.to(dtype if step == "only" else torch.float32) for x in (dout, k, v))
    lse, scoring = torch.zeros(1, 2, tokens, device=device), Scoring(0.1, **features)
    state = lse if step == "only" else lse.double()
    backend.forward(q, k, v, block, scoring, out, state, carry=step == "later")
    saved = Saved(dout, q, lse, backend.delta(out if scoring.dropout_p else dout, dout))
    backend.backward(saved, k, v, block, scoring, q.float(), dk, dv)


def compile_step(backend, size, v_size, dtype, capability=90, **options):
    module = _load(backend)
    with compiling(capability) as kernels:
        launch_step(module, size, v_size, dtype, **options)
    return kernels


def inspect(kernel):
    """Triton discards the log of ptxas, so this assembles the PTX again."""
    tools, ptx = triton.knobs.nvidia, kernel.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _output(
            get_ptxas(kernel.metadata.target.arch).path,
            "-v",
            f"--gpu-name={target}",
            source,
            "-o",
            cubin,
        )
        sass = _output(tools.nvdisasm.path, "-c", cubin)
    return Report(
        kernel.name,
        int(re.search(r"Used (\d+) registers", log)[1]),
        int(re.search(r"(\d+) bytes spill stores", log)[1]),
        kernel.metadata.shared,
        [line for line in log.splitlines() if "Performance Loss" in line or "warning" in line],
        sass,
    )


def _output(*command):
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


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
