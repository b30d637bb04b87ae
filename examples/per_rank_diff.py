"""Compare each rank's results with unsharded attention: a script to copy and change.

torchrun --nproc-per-node 2 examples/per_rank_diff.py
"""

import torch
import torch.distributed as dist

from ring_flash_attn import Layout, attention, gather, reference
from ring_flash_attn.cli.launch import process_group


def main(device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cu_seqlens = [0, 37, 200, 501]  # Three documents. Any lengths will do.
    layout = Layout.zigzag(cu_seqlens, world_size)

    torch.manual_seed(0)  # Every rank draws the same whole sequence, then keeps its own part.
    q, k, v, dout = torch.randn(4, cu_seqlens[-1], 5, 128).to(device, torch.bfloat16)
    my_q, my_k, my_v = (layout.shard(x, rank).requires_grad_() for x in (q, k, v))
    out, lse = attention(my_q, my_k, my_v, layout, causal=True, return_lse=True)
    dq, dk, dv = torch.autograd.grad(out, (my_q, my_k, my_v), layout.shard(dout, rank))

    mine = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    token_dim = {name: 1 if name == "lse" else 0 for name in mine}
    ours = {name: gather(x.detach(), layout, dim=token_dim[name]) for name, x in mine.items()}
    if rank != 0:
        return

    options = reference.Options(cu_seqlens, causal=True)
    exact = reference.evaluate(q, k, v, options, dout)
    plain = reference.evaluate(q, k, v, options, dout, dtype=q.dtype)
    verdicts = reference.judge(ours, exact, plain)
    for name, verdict in verdicts.items():
        print(f"{name}: {'ok' if verdict.passed else 'FAILED'}")
        for peer in range(world_size):
            error = layout.shard((ours[name] - exact[name]).abs(), peer, token_dim[name])
            print(f"  rank {peer}: max {error.max():.2e}, mean {error.mean():.2e}")
    if not all(verdict.passed for verdict in verdicts.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    with process_group() as device:
        main(device)
