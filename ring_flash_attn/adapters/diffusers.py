"""Splits a diffusers transformer's tokens over the ranks. docs/diffusers.md is its manual.

The model's `_cp_plan` says which modules' tensors to split, and which to join again.
"""

import inspect
import re
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models._modeling_parallel import ContextParallelInput
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..comm.agreement import Fields, agreed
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
_TEXT = "encoder_attention_mask", "encoder_hidden_states"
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
        for handle in (*hooks.handles, *(x for _, some in hooks.hooked.values() for x in some)):
            handle.remove()
    return transformer


class _Step(NamedTuple):
    """One module's part of the plan."""

    arguments: list[str]  # The names of its positional arguments.
    splits: dict[str | int, Any]  # By an argument's name, or by an output's index.
    gathers: list[Any]  # By an output's index.


def _read_plan(model: Any) -> dict[str, _Step]:
    """By module name. The model itself is ""."""
    plan, modules = {"": {}} | model._cp_plan, dict(model.named_modules())
    steps: dict[str, _Step] = {}
    if "cross_attn_rope" in modules:  # LTX-2's plan covers just one of its RoPEs, in one form.
        by_token = dict.fromkeys([0, 1], ContextParallelInput(-2, split_output=True))
        plan |= {"rope": by_token, "cross_attn_rope": by_token}
    if _only_reads_text(model):
        plan[""] = {name: x for name, x in plan[""].items() if name not in _TEXT}
    for pattern, entry in plan.items():
        matches = re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch
        for name in filter(matches, modules):
            arguments = list(inspect.signature(type(modules[name]).forward).parameters)[1:]
            step = steps.setdefault(name, _Step(arguments, {}, []))
            if isinstance(entry, dict):
                step.splits.update(entry)
            else:
                step.gathers.extend(entry if isinstance(entry, tuple | list) else [entry])
    return steps


def _only_reads_text(model: Any) -> bool:
    """Such text stays whole on every rank. Splitting it would cost a ring for a few keys."""
    return "encoder_attention_mask" in model._cp_plan.get("", ())


class _Hooks:
    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.ranks, self.plan = ranks, _read_plan(model)
        self.rng, self.device = RankRNG(), torch.device("cpu")
        self.hooked: dict[str, tuple[nn.Module, list[Any]]] = {}
        self.saved_backend: tuple[Any, ...] = ()
        self.handles = [model.register_forward_pre_hook(self.begin, with_kwargs=True)]

        for name, module in model.named_modules():
            whole_keys = _only_reads_text(model) and name.endswith(_CROSS_ATTENTION)
            if hasattr(module, "processor") and not whole_keys:
                self.around(module, self.set_backend, self.restore_backend)
        # Helios splits and gathers in each layer. The others stay split until their last.
        layers = [name for name, step in self.plan.items() if step.splits and step.gathers]
        for name in layers or [""]:
            self.around(model.get_submodule(name), self.fork_rng, self.rejoin_rng)
        self.hook_planned_modules(model)

    def around(self, module: nn.Module, before: Any, after: Any) -> None:
        self.handles.append(module.register_forward_pre_hook(before))
        self.handles.append(module.register_forward_hook(after, always_call=True))

    def hook_planned_modules(self, model: Any) -> None:
        """Again at each call, since a LoRA that is loaded later wraps modules of the plan."""
        for name in self.plan:
            module, (old, handles) = model.get_submodule(name), self.hooked.get(name, (None, []))
            if module is not old:
                for handle in handles:
                    handle.remove()
                before, after = partial(self.on_inputs, name), partial(self.on_outputs, name)
                handles = [module.register_forward_pre_hook(before, with_kwargs=True)]
                self.hooked[name] = module, [*handles, module.register_forward_hook(after)]

    @eager
    def begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, transport = self.plan[""], transport_of(self.ranks.group)
        inputs = dict(zip(step.arguments, args, strict=False)) | kwargs
        agreed(transport, True, partial(_validate, model, inputs))
        check_same_inputs(inputs, transport, [name for name in inputs if "timestep" not in name])
        self.hook_planned_modules(model)
        if "encoder_hidden_states_mask" in step.arguments:
            inputs |= _padded_text(inputs, transport.size)
        hidden = inputs["hidden_states"]
        self.device = hidden.device

        def split(name: str, x: Tensor) -> Tensor:
            per_token = hidden.dim() == 3 and x.shape[1:2] == hidden.shape[1:2]
            return self.split(name, x, 1) if per_token else x

        for name in (x for x in _PER_TOKEN if x in inputs and x not in step.splits):
            inputs[name] = tree_map_only(Tensor, partial(split, name), inputs[name])
        return (), inputs

    def on_inputs(self, name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, splits, _ = self.plan[name]

        def split(argument: str, x: Any) -> Any:
            return self.split_as_planned(argument, x, splits.get(argument))

        args = (*map(split, names, args), *args[len(names) :])
        return args, {argument: split(argument, x) for argument, x in kwargs.items()}

    def on_outputs(self, name: str, _: Any, __: Any, output: Any) -> Any:
        step, several = self.plan[name], isinstance(output, tuple | list)
        if not (step.gathers or any(isinstance(key, int) for key in step.splits)):
            return output
        outputs = list(output) if several else [output]
        for at, x in enumerate(outputs):
            outputs[at] = self.split_as_planned(name, x, step.splits.get(at))
        for at, how in enumerate(step.gathers):
            outputs[at] = self.ranks.gather(outputs[at], how.gather_dim) if how else outputs[at]
        return tuple(outputs) if several else outputs[0]

    def split_as_planned(self, name: str, x: Any, how: Any) -> Any:
        if isinstance(how, tuple | list) and x is not None:
            return [self.split_as_planned(name, *pair) for pair in zip(x, how, strict=True)]
        if not (how and isinstance(x, Tensor)) or how.expected_dims not in (None, x.dim()):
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

    def set_backend(self, module: Any, _: Any) -> None:
        """For one call, since processors are shared between modules, and replaced."""
        if not hasattr(processor := module.processor, "_parallel_config"):
            raise ValueError(
                f"the attention processor is a {type(processor).__name__}, which takes no part in "
                "context parallelism; use the model's own processor"
            )
        self.saved_backend = processor, processor._attention_backend, processor._parallel_config
        processor._attention_backend, processor._parallel_config = BACKEND, self.ranks

    def restore_backend(self, *_: Any) -> None:
        if self.saved_backend:
            processor, processor._attention_backend, processor._parallel_config = self.saved_backend
        self.saved_backend = ()


def _validate(model: Any, inputs: dict[str, Any]) -> tuple[None, Fields]:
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
    return None, {"the call": f"the forward of {type(model).__name__}"}


def _padded_text(inputs: dict[str, Any], world_size: int) -> dict[str, Tensor]:
    """Pads a short prompt with masked tokens, so that every rank has one."""
    text, mask = inputs["encoder_hidden_states"], inputs.get("encoder_hidden_states_mask")
    if (more := world_size - text.shape[1]) <= 0:
        return {}
    mask = torch.ones_like(text[..., 0]) if mask is None else mask
    text, mask = F.pad(text, (0, 0, 0, more)), F.pad(mask.bool(), (0, more))
    return {"encoder_hidden_states": text, "encoder_hidden_states_mask": mask}
