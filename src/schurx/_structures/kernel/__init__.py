"""Kernel matrices that are evaluated when needed and never stored."""

from .operator import KernelOperator

__all__ = ["KernelOperator"]
