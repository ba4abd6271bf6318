"""Switchable normalization: three launches each way, or four for planes of many chunks."""

from .launchers import plan_backward, plan_forward

__all__ = ["plan_backward", "plan_forward"]
