"""MoBA's steps in portable Triton. They serve the `hopper` back end too: TMA cannot gather."""

from .backward import backward
from .forward import forward
from .select import add_up, select

__all__ = ["add_up", "backward", "forward", "select"]
