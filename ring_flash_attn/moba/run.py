"""The forward and backward of a call: agree, choose, and run the Plan."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..comm.transport import transport_named
from ..kernels.launch import Memory
from ..kernels.sparse.interface import Readers
from ..planning.eager import eager
from ..runtime import run
from ..runtime.call import Call
from ..runtime.plan import Ready
from ..runtime.program import Instruction, execute
from .plan import MobaPlan, Settings

_NAME = "moba_attention"


@eager
def apply(call: Call) -> Any:
    out, chosen = _Attention.apply(*call[:3], call)
    return out if chosen is None else (out, chosen)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        return _forward(inputs[-1], ctx)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, _: None) -> Any:
        q, k, v, out, lse, *lists = ctx.saved_tensors
        call, dout = Call(q, k, v, *ctx.options), torch.zeros_like(out) if dout is None else dout
        readers = Readers(lists[0], lists[1], ctx.plan.slots) if lists else None
        grads = run.backward(call, out, lse, dout, None, ctx.plan, _NAME, readers=readers)
        return tuple(x if kept else None for x, kept in zip(grads, call.needs_grad, strict=True))


@run.on_its_device
def _forward(call: Call, ctx: Any) -> tuple[Tensor, Tensor | None]:
    q, k = (x if x.dim() == 4 else x[None] for x in call[:2])

    def prepare(plan: MobaPlan) -> Ready:
        ready = plan.prepare(run.FORWARD, {"q": call.q, "k": call.k, "v": call.v}, call)
        ready.memory["key sums"] = plan.key_sums(k)
        return ready

    def choose(plan: MobaPlan, memory: Memory) -> None:
        chosen = plan.choose(q, memory.pop("key sums"))
        memory["readers"] = None if chosen is None else Readers.of(chosen, plan.chunks.count)
        if Settings(*call.numbers).return_chunks:
            memory["chunks"] = plan.chunk_numbers(q, chosen).view(*call.q.shape[:-1], plan.slots)

    def finish(plan: MobaPlan, ready: Ready) -> tuple[Tensor, Tensor | None]:
        first = Instruction([], partial(choose, plan), [], "ring_flash_attn choose")
        execute([first, *ready.program], memory := ready.memory, plan.transport)
        out, readers = memory["out"], memory["readers"]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call[:3], out, memory["lse"], *(readers or ())[:2])
        ctx.options, ctx.plan = call[3:], plan
        return out, memory.get("chunks")

    find = partial(run.find_plan, kind=MobaPlan)
    return run.together(call, _NAME, transport_named(call.group), find, prepare, finish)
