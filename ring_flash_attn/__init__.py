"""Exact attention over a sequence that is split across GPUs."""

from .api import attention, gather, merge
from .planning.layout import Layout

__version__ = "0.2.0"

__all__ = ["Layout", "attention", "gather", "merge"]
