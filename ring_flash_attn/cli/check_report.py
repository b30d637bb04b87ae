"""Measures a run of `check` against the reference, and prints it as tables or JSON."""

import argparse
import json
from typing import Any, cast

import torch
from torch import Tensor

from .. import reference, reference_masks, reference_moba
from ..planning.layout import Layout
from . import launch, words
from .check_calls import FUNCTIONS, TOKEN_DIMS, Results, Trial, backend_name, flash_attention
from .check_inputs import Problem
from .words import several

Record = dict[str, Any]
Verdicts = dict[str, reference.Verdict]


def measure(trial: Trial, ours: Results, device: torch.device, args: argparse.Namespace) -> Record:
    """One entry of the JSON's "checks"."""
    name, problem, seen = trial.name, trial.problem, trial.problem.pattern
    q, k, v, dout = (x.to(device) for x in problem[:4])
    ours = {key: x.to(device) for key, x in ours.items()}
    judge = _judge_moba if problem.moba else _judge
    verdicts, exact, moba = judge(ours, problem._replace(q=q, k=k, v=v, dout=dout))
    source, theirs = flash_attention(problem, device) if args.against else (None, {})

    results = {}
    for key in exact:
        layout, dim = trial.layout_of(key), TOKEN_DIMS[key]
        results[key] = {
            "value": _size(exact[key].abs()),
            "error": _by_rank(reference.difference(ours[key], exact[key]), layout, dim),
            "rule": _rule(verdicts[key]),
        }
        if args.against:
            results[key]["flash_attn"] = {
                "difference": _by_rank(reference.difference(ours[key], theirs[key]), layout, dim),
                "error": _size(reference.difference(theirs[key], exact[key])),
            }
    return {
        "function": name if name in FUNCTIONS else "moba_attention" if moba else "attention",
        "layout": FUNCTIONS.get(name, name),
        "backend": backend_name(args.backend, problem, device),
        "strategy": args.strategy,
        "ranks": trial.layout.world_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "shared_gpu": launch.shares_gpu(),
        "dtype": str(q.dtype).removeprefix("torch."),
        "shapes": {"q": list(q.shape), "k": list(k.shape), "v": list(v.shape)},
        "cu_seqlens": seen.boundaries,
        "causal": seen.causal,
        "window": seen.window,
        "mask": seen.named and str(seen.named),
        "kv_cu_seqlens": seen.key_boundaries,
        "scale": q.shape[3] ** -0.5 if problem.scale is None else problem.scale,
        "flash_attn": source,
        "moba": moba,
        "results": results,
        "passed": all(verdict.passed for verdict in verdicts.values()),
    }


def _judge(ours: Results, problem: Problem) -> tuple[Verdicts, Results, None]:
    q, k, v, dout, scale, seen, _ = problem
    mask = seen.named and reference_masks.within_each(*seen.named, seen.boundaries)
    options = reference.Options(
        seen.boundaries, seen.causal, seen.window, scale,
        kv_cu_seqlens=seen.key_boundaries, mask=mask,
    )  # fmt: skip
    exact = reference.evaluate(q, k, v, options, dout)
    plain = reference.evaluate(q, k, v, options, dout, dtype=q.dtype) if q.itemsize == 2 else None
    return reference.judge(ours, exact, plain), exact, None


def _judge_moba(ours: Results, problem: Problem) -> tuple[Verdicts, Results, Record]:
    q, k, v, dout, scale, seen, sizes = problem
    chunk_size, top_k = cast(list[int], sizes)
    options = reference_moba.Options(seen.boundaries, chunk_size, top_k, scale)
    verdicts, exact = reference_moba.judge(ours, q, k, v, options, dout)
    differing = (ours["chunks"] != reference_moba.choose(q, k, options)).any(3)
    record: Record = {"chunk_size": chunk_size, "top_k": top_k, "queries": differing.numel()}
    record |= {"differing": int(differing.sum()), "rule": _rule(verdicts["chunks"])}
    return verdicts, exact, record


def _rule(verdict: reference.Verdict) -> Record:
    return {**verdict._asdict(), "passed": verdict.passed}


def _size(x: Tensor) -> Record:
    return {"max": reference.largest(x), "mean": x.mean().item() if x.numel() else 0.0}


def _by_rank(x: Tensor, layout: Layout, dim: int) -> Record:
    ranks = [_size(layout.shard(x, rank, dim)) for rank in range(layout.world_size)]
    return {**_size(x), "ranks": ranks}


def as_json(report: Record) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)


def as_text(checks: list[Record]) -> str:
    failures = [
        f"{key} of {_title(check)}"
        for check in checks
        for key, result in {"the choice": check["moba"], **check["results"]}.items()
        if result and not result["rule"]["passed"]
    ]
    summary = f"FAILED: {'; '.join(failures)}" if failures else "PASSED"
    return "\n\n".join([*(f"{_heading(check)}\n\n{_table(check)}" for check in checks), summary])


def _title(check: Record) -> str:
    return f"{check['function']} ({check['layout']})"


def _heading(check: Record) -> str:
    batch, tokens, heads, size = check["shapes"]["q"]
    mask = words.mask(check["causal"], check["window"], check["mask"], check["kv_cu_seqlens"])
    where = "sharing" if check["shared_gpu"] else "on"
    lines = [
        f"== {_title(check)}",
        f"{several(check['ranks'], 'rank')} {where} {check['device']}, "
        f"back end {check['backend']}, strategy {check['strategy']}, {check['dtype']}, {mask}",
        f"batch {batch}, {several(tokens, 'token')} in "
        f"{several(len(check['cu_seqlens']) - 1, 'document')}, {several(heads, 'head')} of {size} "
        f"({check['shapes']['k'][2]} K/V), scale {check['scale']:.4g}",
    ]
    if moba := check["moba"]:
        lines.append(f"chunks of {moba['chunk_size']:,}, top_k {moba['top_k']:,}")
        lines.append(
            f"the choice differs from fp64's for {moba['differing']:,} of {moba['queries']:,} "
            f"queries   {_verdict(moba['rule'], 'score gap')}"
        )
    if check["flash_attn"]:
        lines.append(f"FA2 is unsharded FlashAttention-2, from {check['flash_attn']}")
    return "\n".join(lines)


def _verdict(rule: Record, kind: str) -> str:
    word = "ok" if rule["passed"] else "FAILED"
    return f"{word}: {kind} {rule['error']:.1e}, allowed {rule['allowed']:.1e}"


def _table(check: Record) -> str:
    def row(label: str, *sizes: Record) -> str:
        return f"{label:<16}" + "".join(f"{x['max']:>12.2e}{x['mean']:>10.2e}" for x in sizes)

    columns = ["fp64", "FA2"] if check["flash_attn"] else ["fp64"]
    lines = [
        " " * 16 + "".join(f"{'against ' + column:>22}" for column in columns),
        " " * 16 + f"{'max':>12}{'mean':>10}" * len(columns),
    ]
    for key, result in check["results"].items():
        rule, flash = result["rule"], result.get("flash_attn")
        differences = [result["error"], *([flash["difference"]] if flash else [])]
        lines.append(row(f"{key:<5}|value|", result["value"]))
        for rank, sizes in enumerate(zip(*(x["ranks"] for x in differences), strict=True)):
            lines.append(row(f"     rank {rank}", *sizes))
        verdict = _verdict(rule, "relative error" if key == "lse" else "error")
        lines.append(f"{row('     all ranks', *differences)}   {verdict}")
        if flash:
            lines.append(row("     FA2", flash["error"]))
    return "\n".join(lines)
