"""`check`: each rank's results beside unsharded attention. docs/checking.md is its manual."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from ..kernels.backends import NAMES as BACKENDS
from ..planning.spec import STRATEGIES
from . import check_calls as calls
from . import check_inputs as inputs
from . import check_model, check_ranks, launch, masks, words
from . import check_report as report

_DEFAULT_FUNCTIONS = (
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # torchrun reads these too, and stops at any that is a prefix of two flags of its own.
    add = parser.add_argument_group("what to call").add_argument
    add(
        "--function",
        nargs="+",
        default=[],
        choices=calls.FUNCTIONS,
        metavar="NAME",
        help="drop-in functions, such as stripe_flash_attn_func",
    )
    add("--layout", nargs="+", default=[], choices=calls.LAYOUTS, help="attention() on layouts")
    add(
        "--moba",
        nargs=2,
        type=int,
        metavar=("CHUNK_SIZE", "TOP_K"),
        help="moba_attention() in place of attention()",
    )
    add("--backend", choices=BACKENDS, default="auto", help="for --layout")
    add("--strategy", choices=STRATEGIES, default="auto", help="for --layout")
    masks.add_arguments(add)

    add = parser.add_argument_group("on what").add_argument
    add("--input", type=Path, metavar="FILE", help="safetensors of q, k and v; else random values")
    add(
        "--documents",
        nargs="+",
        type=_positive,
        metavar="LENGTH",
        help="the documents' lengths; a function that takes no boundaries gets one sequence",
    )
    add("--batch", type=_positive, metavar="N", help="default: 1")
    add("--heads", type=_positive, metavar="N", help="default: 5")
    add("--kv-heads", type=_positive, metavar="N", help="default: as --heads")
    add("--head-size", type=_positive, metavar="N", help="default: 128")
    add("--dtype", choices=words.DTYPES, help="default: bf16, or that of --input")

    add = parser.add_argument_group("the report").add_argument
    add("--against", choices=["flash-attn"], help="compare with unsharded FlashAttention-2 too")
    add("--json", action="store_true", help="print JSON in place of tables")
    check_model.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """The first rank prints the report, and returns 1 if a result breaks the accuracy rule."""
    if args.model or args.shrink:
        return check_model.main(args)
    with launch.process_group() as device:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        names, problem = _names(args), inputs.problem(args, device, world_size)
        if args.against:
            calls.check_flash_attention(problem, device)
        trials = [calls.prepare(name, problem, world_size) for name in names]
        ranks = check_ranks.describe(problem, device)
        if not (rank or args.json):  # At once, in case a call hangs.
            print(check_ranks.as_text(ranks), end="\n\n", flush=True)
        runs = [calls.run(trial, device, args.backend, args.strategy) for trial in trials]
    # The reference can take longer than a group's timeout, so no rank waits for it.
    if rank:
        return 0
    if device.type == "cuda":
        torch.cuda.empty_cache()
    checks = [report.measure(run, device, against=bool(args.against)) for run in runs]
    print(report.as_json(checks, ranks) if args.json else report.as_text(checks), flush=True)
    return 0 if all(check["passed"] for check in checks) else 1


def _names(args: argparse.Namespace) -> list[str]:
    chosen = [f"--{name}" for name in ("backend", "strategy") if getattr(args, name) != "auto"]
    if args.moba:
        reason = "it checks moba_attention, which is causal and has no window"
        others = "--function", "--against", "--no-causal", "--window", "--mask", "--keys"
        masks.refuse("--moba", reason, args, *others)
    elif args.mask or args.keys:
        flag, reason = "--mask" if args.mask else "--keys", "it checks attention against fp64"
        masks.refuse(flag, reason, args, "--function", "--against")
    if args.moba or args.mask or args.keys:
        return args.layout or ["zigzag"]
    if args.function and chosen:
        raise ValueError(
            f"{args.function[0]} has no argument for {' or '.join(chosen)}; "
            "pass --layout in place of --function, or let the function choose"
        )
    if args.function or args.layout:
        return [*args.function, *args.layout]
    beyond_the_defaults = chosen or args.input or args.kv_heads or args.batch
    return ["zigzag"] if beyond_the_defaults else list(_DEFAULT_FUNCTIONS)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
