"""Every way in which the library changes what someone else's module does."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

# Called as `wrapper(module, inner forward, arguments by name)`.
Wrapper = Callable[[Any, Callable[..., Any], dict[str, Any]], Any]

# Attributes of a wrapped module. Nothing is kept in a closure, so a copy of it uses its own.
_WRAPPER, _INNER = "_context_parallel_wrapper", "_context_parallel_inner"
_HOOKED = "_old_forward"  # Where an accelerate hook keeps the forward that it goes round.


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a block. A module's children stay registered, and are only hidden."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class StandIn:
    """Has a module's attributes, but for those given. A call goes to `forward`, with no hooks."""

    def __init__(self, module: nn.Module, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def wrap_forward(module: Any, wrapper: Wrapper, innermost: bool = False) -> None:
    """Sends the module's calls through `wrapper`, until `unwrap_forward`.

    It goes round whatever `forward` the module has, or if `innermost`, inside accelerate's hook.
    """
    own = vars(module)
    own[_WRAPPER] = wrapper
    if innermost and own.get(_INNER):  # It is still there, inside another library's wrapper.
        return
    slot = _HOOKED if innermost and _HOOKED in own else "forward"
    names = list(inspect.signature(getattr(module, slot)).parameters)

    @functools.wraps(type(module).forward)  # The Trainer and generate read the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(self, _INNER)[forward]
        if not hasattr(self, _WRAPPER):
            return inner(*args, **kwargs)
        return getattr(self, _WRAPPER)(
            self, inner, {**dict(zip(names, args, strict=False)), **kwargs}
        )

    own.setdefault(_INNER, {})[forward] = getattr(module, slot)
    own[slot] = MethodType(forward, module)


def unwrap_forward(module: Any) -> None:
    """Inside another library's wrapper ours must stay, and from now on only passes calls on."""
    own = vars(module)
    own.pop(_WRAPPER, None)
    for slot in ("forward", _HOOKED):
        if inner := own.get(_INNER, {}).pop(getattr(own.get(slot), "__func__", None), None):
            own[slot] = inner
            if slot == "forward" and _is_class_forward(module, inner):
                del own[slot]


def can_wrap_innermost(module: Any) -> bool:
    """Whether `wrap_forward` could get between the class's `forward` and all that goes round it."""
    own = vars(module)
    return bool(own.get(_INNER)) or _is_class_forward(module, own.get(_HOOKED, module.forward))


def with_globals(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` in which those global names have other values. Decorators stay."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = scope | names
    elif (old := CellType(inner)) in (cells or ()):
        cells = tuple(CellType(with_globals(inner, names)) if x == old else x for x in cells)
    else:  # This decorator would call the original.
        return with_globals(inner, names)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def names_in_forward(module: nn.Module) -> set[str]:
    """The globals and attributes that its class's `forward` uses."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward
