"""Splits a diffusers transformer's tokens over the ranks. docs/diffusers.md is its manual.

The model's `_cp_plan` says which modules' tensors to split, and which to join again.
"""

import inspect
import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models._modeling_parallel import ContextParallelInput
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..comm.agreement import agreed
from ..comm.transport import transport_of
from ..planning.eager import eager
from .checks import attention_options, check_same_inputs
from .diffusers_attention import BACKEND, Ranks, register
from .rng import RankRNG

__all__ = ["parallelize", "unparallelize"]

_STATE = "_ring_flash_attn"
# Inputs that may have a value for each token, and that the plans leave out.
_PER_TOKEN = (
    "timestep", "controlnet_block_samples", "controlnet_single_block_samples",
    "video_keyframes_mask",
)  # fmt: skip
# Text that a model with this input only reads. Splitting it would cost a ring for a few keys.
_READ_TEXT = "encoder_attention_mask", "encoder_hidden_states"
_CROSS_ATTENTION = "attn2"
_REFUSED_INPUTS = "kv_cache", "kv_cache_mode"


def parallelize(
    transformer: Any, group: Any = None, *, strategy: str = "auto", backend: str = "auto",
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """Makes the ranks of `group` share each call of `transformer`, in place. Returns it.

    Every rank passes the same inputs, and gets the whole result. Gradients, averaged over the
    ranks, are one process's. The options are those of `attention`.
    """
    if not getattr(transformer, "_cp_plan", None):
        raise ValueError(
            f"transformer is a {type(transformer).__name__}, which declares no context-parallel "
            "plan; pass a model that has a _cp_plan, such as a Wan or Flux pipeline's .transformer"
        )
    # The default group may not exist yet, so each call looks it up.
    transport = None if group is None else transport_of(group)
    ranks = Ranks(transport, attention_options(strategy, backend, deterministic))
    unparallelize(transformer)
    register()
    setattr(transformer, _STATE, _Hooks(transformer, ranks))
    return transformer


def unparallelize(transformer: Any) -> Any:
    """Undoes `parallelize`. Returns the model."""
    if hooks := vars(transformer).pop(_STATE, None):
        for handle in (*hooks.handles, *(x for _, some in hooks.placed.values() for x in some)):
            handle.remove()
    return transformer


class _Hooks:
    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.ranks, modules = ranks, dict(model.named_modules())
        plan = {"": {}} | model._cp_plan
        if "cross_attn_rope" in modules:  # LTX-2's plan has only one of its two, in one form.
            by_token = dict.fromkeys([0, 1], ContextParallelInput(-2, split_output=True))
            plan |= {"rope": by_token, "cross_attn_rope": by_token}
        if reads_text := _READ_TEXT[0] in plan[""]:
            plan[""] = {name: x for name, x in plan[""].items() if name not in _READ_TEXT}
        # By module: the names of its arguments, and its part of the plan.
        self.plan: dict[str, tuple[list[str], list[Any]]] = {}
        for pattern, entry in plan.items():
            for name in filter(
                re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch, modules
            ):
                arguments = list(inspect.signature(type(modules[name]).forward).parameters)[1:]
                self.plan.setdefault(name, (arguments, []))[1].append(entry)
        self.placed: dict[str, tuple[nn.Module, list[Any]]] = {}
        self.lent: tuple[Any, ...] = ()

        self.handles = [model.register_forward_pre_hook(self.begin, with_kwargs=True)]
        for name, module in modules.items():
            if hasattr(module, "processor") and not (
                reads_text and name.endswith(_CROSS_ATTENTION)
            ):
                self.handles.append(module.register_forward_pre_hook(self.borrow))
                self.handles.append(module.register_forward_hook(self.give_back, always_call=True))
        # Helios splits and joins in each layer. The others stay split until their last.
        local = [
            name
            for name, (_, entries) in self.plan.items()
            if {isinstance(x, dict) for x in entries} == {True, False}
        ]
        self.rng, self.device = RankRNG(), torch.device("cpu")
        for module in (modules[name] for name in local or [""]):
            self.handles.append(module.register_forward_pre_hook(self.fork_rng))
            self.handles.append(module.register_forward_hook(self.rejoin_rng, always_call=True))
        self.place(model)

    def place(self, model: Any) -> None:
        """Again at each call, since a LoRA that is loaded later wraps modules of the plan."""
        for name in self.plan:
            module, (old, handles) = model.get_submodule(name), self.placed.get(name, (None, []))
            if module is not old:
                for handle in handles:
                    handle.remove()
                before = module.register_forward_pre_hook(
                    partial(self.before, name), with_kwargs=True
                )
                after = module.register_forward_hook(partial(self.after, name))
                self.placed[name] = module, [before, after]

    @eager
    def begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = dict(zip(self.plan[""][0], args, strict=False)) | kwargs
        transport = transport_of(self.ranks.group)
        agreed(transport, True, lambda: (_refuse(model, inputs), {"the call": "a transformer's"}))
        check_same_inputs(inputs, transport, [name for name in inputs if "timestep" not in name])
        self.place(model)
        world, text = transport.size, inputs.get("encoder_hidden_states")
        if "encoder_hidden_states_mask" in self.plan[""][0] and text.shape[1] < world:  # type: ignore[union-attr]
            inputs |= _padded(text, inputs.get("encoder_hidden_states_mask"), world)  # type: ignore[arg-type]
        hidden, planned = inputs["hidden_states"], self.plan[""][1][0]
        self.device = hidden.device

        def split(name: str, x: Tensor) -> Tensor:
            per_token = hidden.dim() == 3 and x.shape[1:2] == hidden.shape[1:2]
            return self.split(name, x, 1) if per_token else x

        for name in (x for x in _PER_TOKEN if x in inputs and x not in planned):
            inputs[name] = tree_map_only(Tensor, partial(split, name), inputs[name])
        return (), inputs

    def before(self, name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (names, entries), values, kwargs = self.plan[name], list(args), dict(kwargs)
        for argument, how in (
            x for entry in entries if isinstance(entry, dict) for x in entry.items()
        ):
            if argument in kwargs:
                kwargs[argument] = self.planned(argument, kwargs[argument], how)
            elif argument in names[: len(args)]:
                at = names.index(argument)
                values[at] = self.planned(argument, values[at], how)
        return tuple(values), kwargs

    def after(self, name: str, _: Any, __: Any, output: Any) -> Any:
        changes: dict[int, Any] = {}
        outputs = output if isinstance(output, tuple | list) else [output]
        for entry in self.plan[name][1]:
            if isinstance(entry, dict):
                splits = ((at, how) for at, how in entry.items() if isinstance(at, int))
                changes |= {at: self.planned(name, outputs[at], how) for at, how in splits}
            else:
                joins = enumerate(entry if isinstance(entry, tuple | list) else [entry])
                changes |= {
                    at: self.ranks.joined(outputs[at], x.gather_dim) for at, x in joins if x
                }
        changed = tuple(changes.get(at, x) for at, x in enumerate(outputs)) if changes else None
        return changed if changed is None or outputs is output else changed[0]

    def planned(self, name: str, x: Any, how: Any) -> Any:
        if isinstance(how, tuple | list) and x is not None:
            return [self.planned(name, *pair) for pair in zip(x, how, strict=True)]
        if not isinstance(x, Tensor) or how.expected_dims not in (None, x.dim()):
            return x  # As with a timestep that is not by token.
        return self.split(name, x, how.split_dim)

    def split(self, name: str, x: Tensor, dim: int) -> Tensor:
        transport = transport_of(self.ranks.group)
        if x.shape[dim] < transport.size:  # The models' reshapes fail on no tokens.
            raise ValueError(
                f"{name} has {x.shape[dim]} tokens, but the {transport.size} ranks need one each; "
                "pad it, or use a smaller group"
            )
        return x.tensor_split(transport.size, dim)[transport.rank]

    def fork_rng(self, *_: Any) -> None:
        self.rng.fork(self.device, transport_of(self.ranks.group).rank)

    def rejoin_rng(self, *_: Any) -> None:
        self.rng.rejoin()

    def borrow(self, module: Any, _: Any) -> None:
        """For one call, since processors are shared between modules, and replaced."""
        if not hasattr(processor := module.processor, "_parallel_config"):
            raise ValueError(
                f"the attention processor is a {type(processor).__name__}, which takes no part in "
                "context parallelism; use the model's own processor"
            )
        self.lent = processor, processor._attention_backend, processor._parallel_config
        processor._attention_backend, processor._parallel_config = BACKEND, self.ranks

    def give_back(self, *_: Any) -> None:
        if self.lent:
            processor, processor._attention_backend, processor._parallel_config = self.lent
        self.lent = ()


def _refuse(model: Any, inputs: dict[str, Any]) -> None:
    if getattr(model, "is_cache_enabled", False):
        raise ValueError(
            "the model has a cache enabled, which would skip layers by what one rank sees; "
            "call disable_cache()"
        )
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None):
        raise ValueError("the model has diffusers' context parallelism enabled too; use just one")
    if model.config.get("is_amplify_history"):
        raise ValueError("is_amplify_history is set, which counts tokens by shard; use one process")
    for name in (x for x in _REFUSED_INPUTS if inputs.get(x) is not None):
        raise ValueError(f"{name} is given, and cached keys cannot be split; leave it out")


def _padded(text: Tensor, mask: Tensor | None, tokens: int) -> dict[str, Tensor]:
    """A short prompt, with hidden tokens for the ranks that would have none."""
    mask, more = torch.ones_like(text[..., 0]) if mask is None else mask, tokens - text.shape[1]
    text, mask = F.pad(text, (0, 0, 0, more)), F.pad(mask.bool(), (0, more))
    return {"encoder_hidden_states": text, "encoder_hidden_states_mask": mask}
