"""A stack of decoder layers in the shape of Llama 3 8B, with random bf16 weights.

It has no embedding, output head, optimiser or checkpointing, and is not compiled.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .timing import Step

LAYERS = 2
WIDTH, MLP_WIDTH, KV_WIDTH, HEAD_SIZE, ROPE_BASE = 4096, 14336, 1024, 128, 500_000.0
LAYER_WEIGHTS = WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * MLP_WIDTH)
DTYPE = torch.bfloat16


class Layer(nn.Module):
    def __init__(self, attend: Callable[..., Tensor], device: torch.device) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, device=device, dtype=DTYPE)
        norm = partial(nn.RMSNorm, WIDTH, 1e-5, device=device, dtype=DTYPE)
        self.attend, self.attention_norm, self.mlp_norm = attend, norm(), norm()
        self.qkv = nn.ModuleList(linear(WIDTH, n) for n in (WIDTH, KV_WIDTH, KV_WIDTH))
        self.out = linear(WIDTH, WIDTH)
        self.gate, self.up = linear(WIDTH, MLP_WIDTH), linear(WIDTH, MLP_WIDTH)
        self.down = linear(MLP_WIDTH, WIDTH)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (project(normed).unflatten(-1, (-1, HEAD_SIZE)) for project in self.qkv)
        x = x + self.out(self.attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def training_step(attend: Callable[..., Tensor], positions: Tensor) -> Step:
    """Forward and backward of the tokens at `positions`, with gradients for every weight."""
    device = positions.device
    layers = nn.ModuleList(Layer(attend, device) for _ in range(LAYERS))
    frequencies = ROPE_BASE ** -(torch.arange(0, HEAD_SIZE, 2, device=device) / HEAD_SIZE)
    angles = positions[:, None, None] * frequencies.repeat(2)
    cos, sin = angles.cos().to(DTYPE), angles.sin().to(DTYPE)
    first, grad = (torch.randn(1, len(positions), WIDTH, device=device, dtype=DTYPE) for _ in "xg")
    leaves = [first.requires_grad_(), *layers.parameters()]

    def step() -> tuple[Tensor, ...]:
        x = first
        for layer in layers:
            x = layer(x, cos, sin)
        return torch.autograd.grad(x, leaves, grad)

    return step


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    front, back = x.chunk(2, -1)
    return x * cos + torch.cat([-back, front], -1) * sin
