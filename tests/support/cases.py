"""A whole attention problem, which a test runs on real ranks and compares with the reference."""

import contextlib
import dataclasses
import importlib
from dataclasses import dataclass, field
from itertools import accumulate
from unittest import mock

import torch
import torch.distributed as dist

from ring_flash_attn import Layout, attention, reference
from ring_flash_attn.comm.transport import Transport, transport_of
from ring_flash_attn.kernels.interface import Kernels
from ring_flash_attn.kernels.launch import Card
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import Cluster
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.simulate import Simulator
from ring_flash_attn.planning.spec import Shape, Spec
from ring_flash_attn.planning.traffic import Survey
from tests.support import masks
from tests.support.transports import Dawdling, Wrapper

LAYOUTS = ("contiguous", "per_document", "zigzag", "striped", "balanced", "scattered")
STRATEGIES = ("ring", "direct", "allgather", "ulysses")
STRIDES = ("contiguous", "fused", "head_major", "offset", "size_major")


def make_layout(kind, boundaries, world, seed=0):
    if kind == "per_document":
        return Layout.contiguous(boundaries, world, per_document=True)
    if kind == "scattered":  # Uneven, and with no pattern.
        generator = torch.Generator().manual_seed(seed)
        weights = torch.rand(world, generator=generator) ** 2
        owner = torch.multinomial(weights, boundaries[-1] + 1, True, generator=generator)[1:]
        return Layout.from_indices(boundaries, [(owner == r).nonzero()[:, 0] for r in range(world)])
    return getattr(Layout, kind)(boundaries, world)


def restride(x, how):
    """The same values in another arrangement, with NaN in any gaps."""
    if how == "head_major":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if how == "size_major":
        return x.mT.contiguous().mT
    if how == "fused":
        gap = torch.full_like(x, torch.nan)
        return torch.stack([gap, x, gap], -3)[..., 1, :, :]
    if how == "offset":
        return torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2]
    return x


@dataclass(frozen=True)
class Case:
    lengths: tuple = (37,)
    world: int = 1
    layout: str = "zigzag"
    batch: int | None = None
    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    v_size: int | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    strides: str = "contiguous"
    causal: bool = True
    window: tuple = (-1, -1)
    mask: tuple | None = None  # A recipe, in place of those two. Hidden rows then hold NaN.
    kv_lengths: tuple | None = None
    kv_layout: str = "zigzag"
    scale: float | None = None
    softcap: float = 0.0
    alibi: str | None = None  # A row of slopes for "all", or for each "batch" row or "document".
    sinks: bool = False
    dropout_p: float = 0.0
    dlse: bool = False
    deterministic: bool = False
    strategy: str = "ring"
    backend: str = "auto"
    # On `hopper`, plan as for one multiprocessor, so that a small case's programs take many heads.
    crowded: bool = False
    # Small cases would never be given many stages. With these, a CPU's transfers dawdle too.
    stages: int = 0  # For "direct".
    slices: int = 0  # For "ulysses" and "allgather": at most so many.
    per_host: int = 0
    seed: int = 0
    given: dict = field(default_factory=dict, repr=False)  # Tensors that replace the drawn ones.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def boundaries(self):
        return [0, *accumulate(self.lengths)]

    @property
    def hosts(self):
        return tuple(rank // (self.per_host or 8) for rank in range(self.world))

    def make_layout(self):
        return make_layout(self.layout, self.boundaries, self.world, self.seed)

    def make_kv_layout(self):
        if self.kv_lengths is None:
            return None
        return make_layout(
            self.kv_layout, masks.boundaries(self.kv_lengths), self.world, self.seed // 2
        )

    def tensors(self):
        """The global inputs, the same in every process."""
        generator = torch.Generator().manual_seed(self.seed)
        lead = () if self.batch is None else (self.batch,)
        tokens, v_size = sum(self.lengths), self.v_size or self.size
        keys = sum(self.kv_lengths or self.lengths)

        def draw(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator).to(dtype)

        rows = {"all": (), "batch": lead, "document": (len(self.lengths),)}.get(self.alibi)
        drawn = {
            "q": draw(*lead, tokens, self.heads, self.size),
            "k": draw(*lead, keys, self.kv_heads, self.size),
            "v": draw(*lead, keys, self.kv_heads, v_size),
            "dout": draw(*lead, tokens, self.heads, v_size),
            "dlse": draw(*lead, self.heads, tokens) if self.dlse else None,
            "sinks": draw(self.heads) if self.sinks else None,
            "alibi_slopes": None if rows is None else draw(*rows, self.heads).float().abs() / 8,
        }
        drawn |= {name: x.to(self.dtype) for name, x in self.given.items()}
        return {name: None if x is None else x.to(self.device) for name, x in drawn.items()}

    def with_nan_padding(self):
        """`tensors`, with NaN wherever the mask lets it be."""
        x = self.tensors()
        if self.mask:
            seen = masks.visible(self.mask).to(self.device)
            for name, axis in (("q", 1), ("dout", 1), ("k", 0), ("v", 0)):
                x[name] = x[name].masked_fill(~seen.any(axis)[:, None, None], torch.nan)
        return x

    def options(self, tensors):
        names = *("causal", "window") * (not self.mask), "scale", "softcap", "dropout_p", "seed"
        shared = {name: tensors[name] for name in ("alibi_slopes", "sinks")}
        return {name: getattr(self, name) for name in names} | shared

    def reference(self, dtype=torch.float64):
        x = self.tensors()
        given, seen = self.options(x), self.mask and masks.visible(self.mask).to(self.device)
        given["mask"] = self.mask and (lambda i, j: seen[i, j])
        given["kv_cu_seqlens"] = self.kv_lengths and masks.boundaries(self.kv_lengths)
        options = reference.Options(self.boundaries, **given)
        return reference.evaluate(x["q"], x["k"], x["v"], options, x["dout"], x["dlse"], dtype)


def rank_in(group):
    if isinstance(group, Transport):
        return group.rank
    if isinstance(group, dist.device_mesh.DeviceMesh):
        return group.get_local_rank()
    return dist.get_rank(group) if dist.is_initialized() else 0


def with_choices(route, shape, case):
    """`route`, but with the case's stages or slices."""
    if route.strategy == "direct" and case.stages:
        return route._replace(stages=min(case.stages, case.world - 1))
    if not (route.heads and case.slices):
        return route
    heads, group = shape.heads // route.team, shape.heads // shape.kv_heads
    sizes = [
        n for n in range(1, heads + 1) if n % group == 0 or (route.team > 1 and group % n == 0)
    ]
    return route._replace(heads=next(n for n in sizes if n * case.slices >= heads))


@contextlib.contextmanager
def steering(group, case, wrapper=None):
    """Yields the `group` and `check` for a call that takes the case's own choices."""
    if not (case.crowded or case.stages or case.slices or case.per_host or wrapper):
        yield {"group": group}
        return
    choose = routes.choose
    with contextlib.ExitStack() as stack:
        chosen = stack.enter_context(mock.patch.object(routes, "choose"))
        chosen.side_effect = lambda spec, *rest: with_choices(choose(spec, *rest), spec.shape, case)
        if case.crowded:
            dealing = importlib.import_module("ring_flash_attn.kernels.hopper.dealing")
            stack.enter_context(mock.patch.object(dealing, "card", lambda _: Card((9, 0), 1, 0)))
        transport_of(group).connect(torch.device(case.device), widely=True)
        wrapper = wrapper or (Dawdling if case.device == "cpu" else Wrapper)
        yield {"group": wrapper(transport_of(group), case.hosts), "check": False}


def run_rank(group, case, wrapper=None):
    """One rank's out, lse and gradients, on the CPU."""
    rank, layout, x = rank_in(group), case.make_layout(), case.with_nan_padding()
    kv_layout = case.make_kv_layout()
    cuts = {"q": layout, "k": kv_layout or layout, "v": kv_layout or layout, "dout": layout}
    q, k, v, dout = (restride(cut.shard(x[n], rank, -3), case.strides) for n, cut in cuts.items())
    leaves = {"dq": q, "dk": k, "dv": v} | ({"dsinks": x["sinks"]} if case.sinks else {})
    inputs = [dout, *(leaf.requires_grad_() for leaf in leaves.values())]
    before = [tensor.clone() for tensor in inputs]
    how = {name: getattr(case, name) for name in ("deterministic", "strategy", "backend")}
    how |= {"mask": case.mask and masks.made(case.mask), "kv_layout": kv_layout}
    with steering(group, case, wrapper) as where:
        out, lse = attention(q, k, v, layout, return_lse=True, **where, **how, **case.options(x))

    outputs = {out: dout} | ({lse: layout.shard(x["dlse"], rank, -1)} if case.dlse else {})
    grads = torch.autograd.grad(list(outputs), list(leaves.values()), list(outputs.values()))
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    results = {"out": out, "lse": lse} | dict(zip(leaves, grads, strict=True))
    return {name: result.detach().cpu() for name, result in results.items()}


def join(layout, parts, kv_layout=None):
    """The ranks' results in global order."""
    cuts = dict.fromkeys(["dk", "dv"], kv_layout or layout)
    return {
        name: sum(part[name].double() for part in parts)
        if name == "dsinks"
        else cuts.get(name, layout).unshard(
            [part[name] for part in parts], -1 if name == "lse" else -3
        )
        for name in parts[0]
    }


def run(case, pool=None):
    """Global results. With no pool, a one-rank case runs in this process."""
    parts = pool.run(case.world, run_rank, case) if pool else [run_rank(None, case)]
    return join(case.make_layout(), parts, case.make_kv_layout())


def assert_accurate(case, results):
    plain = case.reference(case.dtype) if case.dtype.itemsize == 2 else None
    verdicts = reference.judge(results, case.reference(), plain)
    failures = {name: verdict for name, verdict in verdicts.items() if not verdict.passed}
    assert not failures, f"{failures} in {case}"


def check(case, pool=None):
    results = run(case, pool)
    assert_accurate(case, results)
    return results


@dataclass(frozen=True)
class Target:
    """A back end and type, as a case to vary, and the pool that can run it."""

    pool: object
    case: Case

    @property
    def interpreted(self):
        """If so, tests keep their sizes small."""
        return self.case.backend == "triton" and self.case.device == "cpu"

    @property
    def or_auto(self):
        """The back end for a call that only the general ones can do."""
        return "auto" if self.case.backend in ("hopper", "vendor") else self.case.backend

    def check(self, **changes):
        return check(self.case.but(**changes), self.pool)


def modelled(case):
    """The simulator of the route that `steering` gives the case."""
    dims = case.size, case.v_size or case.size
    shape = Shape(case.heads, case.kv_heads, *dims, case.batch or 1, case.dtype, case.dtype)
    mask = masks.made(case.mask) if case.mask else Window.of(case.causal, case.window)
    spec = Spec(case.make_layout(), mask, shape, case.strategy, kv_layout=case.make_kv_layout())
    route = with_choices(routes.choose(spec, Cluster(case.hosts)), shape, case)
    return Simulator(Survey(spec, route.team, exact=True), route, Cluster(case.hosts))


def without_kernels():
    """Calls that are planned inside launch nothing."""
    return mock.patch.multiple(
        Kernels, **dict.fromkeys(["forward", "backward", "delta", "move"], lambda *_: None)
    )
