"""What fine-tuning a Hugging Face model costs: the head, whole batches, prefixes, hybrids.

    python benchmarks/finetune.py [head] [whole] [prefixes] [hybrid] [longest]

All but `head` replay one rank of eight. They need transformers, and `hybrid` needs 5.27 and
flash-linear-attention, which on Hopper needs Triton 3.7.1 or later.
"""

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh

from common import plots, timing
from common.links import Links
from common.transport import Replay
from common.workloads import WORLD
from ring_flash_attn.runtime.trade import Trade
from ring_flash_attn.training import shard_batch

RANK, CARD, HYBRID = 3, 80e9, "qwen3_5_text"
_NAMES = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
QWEN3_1_7B = dict(zip(_NAMES.split(), (151936, 2048, 6144, 16, 8), strict=True))
LLAMA3_8B = dict(zip(_NAMES.split(), (128256, 4096, 14336, 32, 8), strict=True))
QWEN3_5_9B = dict(zip(_NAMES.split(), (248320, 4096, 12288, 16, 4), strict=True))
TINY = dict(zip(_NAMES.split(), (512, 32, 32, 2, 1), strict=True))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.links = args, Links(args.link, args.through_nccl)
        self.device = torch.device("cpu" if args.tiny else "cuda")
        self.k = 2 if args.tiny else 1024  # Tokens in a "K".

    def head(self) -> dict[str, float]:
        """The head and loss of 16K tokens, forward plus backward."""
        shape, options = TINY if self.args.tiny else QWEN3_1_7B, {"dtype": torch.bfloat16}
        width, words = shape["hidden_size"], shape["vocab_size"]
        head = torch.nn.Linear(width, words, bias=False, device=self.device, **options)
        hidden = torch.randn(1, 16 * self.k, width, device=self.device, **options).requires_grad_()
        alone = Replay(0, 1, self.links)
        batch = shard_batch(self._ids(1, 16), group=alone, device=self.device)
        losses = {
            "all logits": lambda: batch.loss(head(hidden)),
            "in chunks": lambda: batch.loss(hidden, head=head),
        }
        return self._race(losses, [hidden, head.weight])

    def whole(self) -> dict[str, float]:
        """A step of 4 layers like Qwen3-1.7B's on 128K tokens, replayed."""
        model, group = self._model(QWEN3_1_7B, 4)
        ids = self._ids(1, 128).to(self.device)

        def on_a_shard() -> torch.Tensor:
            batch = shard_batch(ids, group=group)
            return batch.loss(model.model(**batch.inputs).last_hidden_state, head=model.lm_head)

        losses = {
            "shard_batch": on_a_shard,
            "whole batch": lambda: model(input_ids=ids, labels=ids).loss,
        }
        return self._race(losses, list(model.parameters()))

    def prefixes(self) -> dict[str, float]:
        """A checkpointed step on a prompt of 32K and 8 answers of 4K, replayed."""
        models = {
            "Qwen3-1.7B": (QWEN3_1_7B, 28),
            "4 layers of it": (QWEN3_1_7B, 4),  # Here the head weighs most, and it shares nothing.
            "8 layers of Llama 3 8B": (LLAMA3_8B, 8),
        }
        found = {name: self._prefixes(*x) for name, x in models.items()}
        return {f"{name}, {what}": x for name, each in found.items() for what, x in each.items()}

    def _prefixes(self, shape: Any, layers: int) -> dict[str, float]:
        model, group = self._model(shape, 2 if self.args.tiny else layers)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        ids = torch.cat([self._ids(1, 32).expand(8, -1), self._ids(8, 4)], 1)
        labels = ids.where(torch.arange(36 * self.k) >= 32 * self.k, -100)

        def loss(share: bool) -> torch.Tensor:
            options = {"group": group, "device": self.device, "share_prefixes": share}
            batch = shard_batch(ids, labels=labels, **options)
            return batch.loss(model.model(**batch.inputs).last_hidden_state, head=model.lm_head)

        losses = {"separate rows": partial(loss, False), "shared prefixes": partial(loss, True)}
        return self._race(losses, list(model.parameters()))

    def hybrid(self) -> dict[str, float]:
        """4 layers like Qwen3.5-9B's, with no head to speak of, on 256K tokens, replayed."""
        model, group = self._model(QWEN3_5_9B | {"vocab_size": TINY["vocab_size"]}, 4, kind=HYBRID)
        ids, half = self._ids(1, 256).to(self.device), 128 * self.k

        def untraded(trade: Trade, sizes: Any, to_heads: bool, given: Any) -> list[torch.Tensor]:
            """Tensors of the right shapes, for no time. Their values are an earlier step's."""
            key = to_heads, *((x.shape, x.dtype) for x in given)
            if key not in kept:
                kept[key] = exchange(trade, sizes, to_heads, given)
            return [x.detach() for x in kept[key]]

        def step(ids: torch.Tensor) -> None:
            torch.autograd.grad(model(input_ids=ids, labels=ids).loss, list(model.parameters()))

        steps = {"128K": partial(step, ids[:, :half]), "256K": partial(step, ids)}
        results = {f"GiB at {name}": self._gibibytes(x) for name, x in steps.items()}
        exchange, kept = Trade.exchange, {}
        whole = timing.milliseconds(steps["256K"], 0, 0)
        group.links = Links(0)  # Attention's transfers then take no time either.
        with mock.patch.object(Trade, "exchange", untraded):
            rest = timing.milliseconds(steps["256K"], 0, 0)
        return results | {"ms": whole, "share of it in trades and transfers": 1 - rest / whole}

    def longest(self) -> dict[str, float]:
        """A model like Llama 3 8B with FSDP2, AdamW and checkpointing, on 80 GB cards, replayed."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.links.become(RANK, WORLD)  # FSDP's transfers move nothing, but take their memory.
        model, _ = self._model(LLAMA3_8B, 2 if self.args.tiny else 32, "meta", torch.float32)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        mesh = init_device_mesh(self.device.type, (WORLD,))
        for part in [*model.model.layers, model]:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.to_empty(device=self.device).parameters(), fused=True)

        def peak(thousands: int) -> float:
            ids = self._ids(1, thousands).to(self.device)

            def step() -> None:
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

            self._gibibytes(step)
            return torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0.0

        peak(8)  # It makes the optimiser's state.
        short, long = peak(128), peak(256)
        results = {"GB at 128K tokens": short, "GB at 256K tokens": long}
        if long > short:
            # A tenth of the card is left to NCCL, the context and the allocator's gaps.
            most = int(256 + 128 * (0.9 * CARD / 1e9 - long) / (long - short))
            results["K tokens that fill 72 GB, extrapolated"] = most
            if self.args.confirm:
                results["GB at that length"] = peak(most)
        return results

    def check(self, part: str) -> None:
        """Raises what building the part's model would, without taking any memory."""
        if part != "head":
            self._model(TINY, 4, "meta", kind=HYBRID if part == "hybrid" else "llama")

    def _ids(self, rows: int, thousands: int) -> torch.Tensor:
        return torch.randint(TINY["vocab_size"], (rows, thousands * self.k))

    def _model(
        self, shape: Any, layers: int, device: Any = None, dtype: Any = None, kind: str = "llama"
    ) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        from ring_flash_attn.adapters.hf import parallelize

        config = AutoConfig.for_model(
            kind, **TINY if self.args.tiny else shape, num_hidden_layers=layers
        )
        with torch.device(device or self.device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype or torch.bfloat16)
        group = Replay(RANK, WORLD, self.links)
        return parallelize(model.train(), group), group

    def _race(self, losses: dict[str, Callable[[], Any]], leaves: Any) -> dict[str, float]:
        steps = {name: lambda f=f: torch.autograd.grad(f(), leaves) for name, f in losses.items()}
        seconds = (0, 0) if self.args.tiny else (0.15, 0.3)
        timers = {name: partial(timing.milliseconds, x, *seconds) for name, x in steps.items()}
        for step in steps.values():
            step()
        found, results = timing.race(timers, self.args.rounds), {}
        for name, step in steps.items():
            results |= {f"{name}: ms": found[name].ms, f"{name}: GiB": self._gibibytes(step)}
        first, second = steps
        return results | {f"time of {second} over {first}": found[second].ms / found[first].ms}

    def _gibibytes(self, step: timing.Step) -> float:
        """At the peak, beyond what was allocated before. The CPU keeps no count."""
        if self.device.type == "cuda":
            return timing.extra_mebibytes(step) / 1024
        step()
        return 0.0


def main() -> None:
    parts = ["head", "whole", "prefixes", "hybrid", "longest"]
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    add("--rounds", type=int, default=5)
    add("--confirm", action="store_true", help="run a step of the longest length, for minutes")
    add("--tiny", action="store_true", help="only try the script, on the CPU")
    timing.add_outputs(parser)
    Links.add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; pass any of {', '.join(parts)}")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a CUDA GPU")
    # This folder goes last, or its kernels.py would hide the package that transformers imports.
    sys.path.sort(key=lambda folder: folder.endswith("benchmarks"))

    bench, chosen = Bench(args), args.parts or parts
    for part in chosen:
        try:
            bench.check(part)
        except (ImportError, ValueError) as error:
            parser.error(f"{part} cannot run; install transformers 5.27, or leave it out\n{error}")

    print(note := f"A replay is of rank {RANK} of {WORLD}, with links of {args.link:g} GB/s.")
    print(timing.describe_machine())
    results, panels = {}, []
    for part in chosen:
        print(f"\n{getattr(bench, part).__doc__}", flush=True)
        results[part] = getattr(bench, part)()
        for name, value in results[part].items():
            print(f"{value:10.3f}  {name}", flush=True)
        timing.save(args.json, results, note=note)  # Now, as a later part may run out of memory.
        unit = "GB" if part == "longest" else "ms"
        figures = {name: x for name, x in results[part].items() if re.search("^GB|ms$", name)}
        panels.append(plots.Panel(part, unit, {"": figures}))
        plots.draw(args.plot, panels, note)


if __name__ == "__main__":
    main()
