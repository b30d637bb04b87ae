"""`check`: each rank's results beside unsharded attention. docs/checking.md is its manual."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from ..kernels.backends import NAMES as BACKENDS
from ..planning.spec import STRATEGIES
from . import check_calls, check_inputs, check_model, check_ranks, check_report, flags, launch

_DEFAULT_FUNCTIONS = (
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
)
_CLASHES = (
    ("--moba", ("--function", "--against", *flags.PATTERN), "MoBA has a causal mask of its own"),
    ("--mask", ("--function", "--against"), "only attention() takes such a mask"),
    ("--keys", ("--function", "--against"), "only attention() takes other keys"),
    ("--function", ("--backend", "--strategy"), "a drop-in function chooses for itself"),
    ("--input", (*flags.SHAPE, "--keys"), "the file sets the shape"),
)
# The default functions cannot honour these, so each makes the default --layout zigzag.
_NEED_A_LAYOUT = "--backend --strategy --input --batch --kv-heads --mask --keys --moba"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # torchrun parses these too, and rejects any flag that is a prefix of two of its own.
    add = parser.add_argument_group("what to call").add_argument
    names, meaning = check_calls.FUNCTIONS, "drop-in functions, such as stripe_flash_attn_func"
    add("--function", nargs="+", default=[], choices=names, metavar="NAME", help=meaning)
    add("--layout", nargs="+", default=[], choices=flags.LAYOUTS, help="attention() on layouts")
    size = flags.number("a whole number", least=float("-inf"))  # moba_attention checks the range.
    meaning = "moba_attention() in place of attention()"
    add("--moba", nargs=2, type=size, metavar=("CHUNK_SIZE", "TOP_K"), help=meaning)
    add("--backend", choices=BACKENDS, default="auto", help="for --layout")
    add("--strategy", choices=STRATEGIES, default="auto", help="for --layout")
    flags.add_pattern(add)

    add = parser.add_argument_group("on what").add_argument
    meaning = "safetensors of q, k and v, which set the shape and type; default: random values"
    add("--input", type=Path, metavar="FILE", help=meaning)
    meaning = "4096, 4k, or 8x512 for 8; a function that takes no boundaries gets one sequence"
    add("--documents", nargs="+", action=flags.Lengths, metavar="LENGTH", help=meaning)
    flags.add_shape(add, check_inputs.HEADS)

    add = parser.add_argument_group("the report").add_argument
    add("--against", choices=["flash-attn"], help="compare with unsharded FlashAttention-2 too")
    add("--json", action="store_true", help="print JSON in place of tables")

    add = parser.add_argument_group("a transformers model, in place of attention").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="compare its logits, loss and gradients, in fp32")
    add("--shrink", action="store_true", help="a small random copy, which needs only its config")


def main(args: argparse.Namespace) -> int:
    """The first rank prints the report, and returns 1 if a result breaks the accuracy rule."""
    if args.model is not None or args.shrink:
        return check_model.main(args)
    for flag, others, reason in _CLASHES:
        flags.refuse(args, flag, others, reason)
    with launch.process_group() as device:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        problem = check_inputs.problem(args, device, world_size)
        if args.against:
            check_calls.check_flash_attention(problem, device)
        trials = [check_calls.prepare(name, problem, world_size) for name in _names(args)]
        ranks = check_ranks.describe(problem, device)
        if not (rank or args.json):  # Before the calls, in case one of them hangs.
            print(check_ranks.as_text(ranks), end="\n\n", flush=True)
        runs = [(x, check_calls.run(x, device, args.backend, args.strategy)) for x in trials]
    # The reference can take longer than a group's timeout, so no rank waits for it.
    if rank:
        return 0
    torch.cuda.empty_cache()  # Does nothing without a GPU.
    checks = [check_report.measure(trial, results, device, args) for trial, results in runs]
    passed = all(check["passed"] for check in checks)
    record = {"passed": passed, "checks": checks, "ranks": ranks}
    print(check_report.as_json(record) if args.json else check_report.as_text(checks), flush=True)
    return 0 if passed else 1


def _names(args: argparse.Namespace) -> list[str]:
    if args.function or args.layout:
        return [*args.function, *args.layout]
    if set(flags.given(args)) & set(_NEED_A_LAYOUT.split()):
        return ["zigzag"]
    return list(_DEFAULT_FUNCTIONS)
