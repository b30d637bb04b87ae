"""Context parallelism for transformers' Trainer, and TRL's. See docs/huggingface.md.

A parallelized model returns the same on every rank of its group. So all that the trainer needs is
to take each group for one process: when it deals out batches, and when it counts and gathers.
Weights and gradients stay the business of all ranks. Every hook into the trainers and accelerate
is in this file.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.utils import DistributedType, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from transformers import Trainer

from ..comm.agreement import Fields, agreed
from ..comm.transport import transport_of
from ..planning.limits import is_integer
from ..training.batch import check_layout
from .checks import attention_options
from .hf import keeping_logits, parallelize

__all__ = ["context_parallel"]

Class = TypeVar("Class", bound=type)
_Base: Any = object  # For the type checker, to which the trainer's members are unknown.

_SUPPORTED = ("Trainer", "SFTTrainer", "DPOTrainer", "RewardTrainer")
_OPTIONS = ("layout", "strategy", "backend", "deterministic", "check")
# accelerate gives one batch to the ranks along a mesh dimension that has the second name.
_DATA, _CONTEXT = "dp_replicate", "cp"


def context_parallel(trainer: Class, size: int | None = None, **options: Any) -> Class:
    """A subclass of `trainer` in which `size` consecutive ranks, by default all, share each batch.

    A run on N ranks equals the plain class's run on N / size. `trainer` is transformers' `Trainer`,
    TRL's `SFTTrainer`, `DPOTrainer` or `RewardTrainer`, or a subclass of your own. `options` go to
    `parallelize`.

    Raises:
        ValueError: For any other trainer. Its constructor raises for a setting that cannot work.
    """
    _check_class(trainer)
    if size is not None and not (is_integer(size) and size > 0):
        raise ValueError(f"size is {size!r}; pass the number of ranks that share a batch")
    for name in options.keys() - set(_OPTIONS):
        raise ValueError(f"{name} is not an option of context_parallel; pass any of {_OPTIONS}")
    check_layout(options.get("layout", "zigzag"))
    attention_options(**{name: x for name, x in options.items() if name != "layout"})
    settings = {"_context_size": size, "_context_options": options, "__doc__": trainer.__doc__}
    return cast(Class, type(f"ContextParallel{trainer.__name__}", (_Hooks, trainer), settings))


class _Hooks(_Base):
    """Goes in front of the class that it changes."""

    _context_size: int | None
    _context_options: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._parallelize_models()  # Last, so that our forward goes round TRL's fused head.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        world = transport_of(None)

        def prepare() -> tuple[int, Fields]:
            size = self._context_size or world.size
            _check_settings(self, size, world.size)
            return size, {"the call": "context_parallel", "size": size}

        self._context_size = size = agreed(world, self._context_options.get("check", True), prepare)
        self._context_group = None
        if dist.is_initialized():
            shape, names = (world.size // size, size), (_DATA, _CONTEXT)
            mesh = init_device_mesh(self.args.device.type, shape, mesh_dim_names=names)
            self._context_group = mesh[_CONTEXT]
            self.accelerator.__class__, self.accelerator.groups = _GroupsAsProcesses, mesh
            self.accelerator.dataloader_config.dispatch_batches = False
            self.gather_function = functools.partial(
                self.accelerator.gather_for_metrics,
                use_gather_object=self.args.eval_use_gather_object,
            )

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        return parallelize(model, self._context_group, **self._context_options)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_models()  # DPOTrainer's constructor calls it.
        return super()._precompute_ref_logps(*args, **kwargs)

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        """A loss is multiplied by `num_processes`. Saving, elsewhere, needs the true number."""
        self.accelerator.in_loss = True
        try:
            with super().compute_loss_context_manager():
                yield
        finally:
            self.accelerator.in_loss = False

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with contextlib.nullcontext() if prediction_loss_only else keeping_logits(self.model):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._context_size

    def floating_point_ops(self, inputs: Any) -> float:
        return super().floating_point_ops(inputs) / self._context_size  # All ranks' are added up.

    def _parallelize_models(self) -> None:
        for model in (self.model, getattr(self, "ref_model", None)):
            if model is not None:
                parallelize(model, self._context_group, **self._context_options)


class _GroupsAsProcesses(Accelerator):
    """The ranks of a group get the same batch, and what they hand in is gathered once."""

    groups: Any
    in_loss = False

    @property
    def num_processes(self) -> int:
        return self.groups[_DATA].size() if self.in_loss else super().num_processes

    def _prepare_device_mesh(self) -> Any:
        return self.groups

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seed = data_loader.worker_init_fn
        if "rank" in getattr(seed, "keywords", ()):  # A random collator must draw alike in a group.
            replica = self.groups[_DATA].get_local_rank()
            data_loader.worker_init_fn = functools.partial(seed, rank=replica)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        replicas = transport_of(self.groups[_DATA])

        def gather_one(x: Tensor) -> Tensor:
            x = torch.atleast_1d(x.detach()).contiguous()
            replicas.all_gather(whole := x.new_empty((replicas.size * len(x), *x.shape[1:])), x)
            return whole

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
            use_gather_object &= self.groups[_DATA].size() > 1  # One process keeps its tensors.
        except TypeError:
            use_gather_object = True
        if use_gather_object and self.groups[_CONTEXT].get_local_rank():
            input_data = []  # Lists of objects are joined over all ranks.
        return super().gather_for_metrics(input_data, use_gather_object)


def _check_class(trainer: Any) -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise ValueError(f"transformers is {transformers.__version__}; install 5.17 or later")
    remedy = f"pass one of {', '.join(_SUPPORTED)}, or a subclass of your own"
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise ValueError(f"trainer is {trainer!r}; {remedy}")
    if issubclass(trainer, _Hooks):
        raise ValueError(f"trainer is {trainer.__name__}, which is split already; {remedy}")
    for kind in trainer.__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("transformers", "trl") and issubclass(kind, Trainer):
            if kind.__name__ not in (*_SUPPORTED, "_BaseTrainer", "BaseTrainer"):
                raise ValueError(
                    f"trainer is a {kind.__name__}, which is not supported, as it may generate "
                    f"or compare the rows of different ranks; {remedy}"
                )
        if package == "trl" and kind.__name__ in ("SFTTrainer", "DPOTrainer"):
            if not hasattr(sys.modules[kind.__module__], "add_fused_lm_head"):
                raise ValueError(
                    f"TRL is {sys.modules['trl'].__version__}, whose {kind.__name__} reads all "
                    "the logits; install TRL 1.20 or later"
                )


def _check_settings(trainer: Any, size: int, ranks: int) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    if ranks % size:
        raise ValueError(f"size is {size}, but the run has {ranks} ranks; pass a divisor of that")
    kind, fsdp = accelerator.distributed_type, getattr(accelerator.state, "fsdp_plugin", None)
    engines = DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA
    refusals = {
        f"{kind.value} is in use; use DDP or FSDP2": kind in engines,
        "fsdp_version is 1; set it to 2 in fsdp_config": fsdp and fsdp.fsdp_version != 2,
        "parallelism_config is given, or the model is sharded already; leave that to fsdp": (
            getattr(accelerator, "parallelism_config", None) is not None
            or getattr(trainer.model, "is_distributed_loading_by_transformers", False)
        ),
        f"one process sees {args.n_gpu} GPUs; start one for each, with torchrun": args.n_gpu > 1,
        "dispatch_batches is True, which gives each rank its own batch; leave it out": (
            accelerator.dispatch_batches
        ),
        "train_sampling_strategy is 'batch_rebalance', which gives each rank its own batch; "
        "choose another": args.train_sampling_strategy == "batch_rebalance",
        "dataloader_in_order is False, so ranks may get batches in different orders; "
        "leave it out": not args.dataloader_in_order,
        "neftune_noise_alpha is given, whose noise would follow the shard's length; "
        "leave it out": args.neftune_noise_alpha is not None,
    }
    for refusal, applies in refusals.items():
        if applies:
            raise ValueError(f"context_parallel cannot work, as {refusal}")
