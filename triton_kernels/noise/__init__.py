"""Noise sampling in Triton. It has the algorithms and the random stream of csrc/noise, where the reasons are given."""

from .config import select_launch_config
from .launcher import plan_sampling

__all__ = ["plan_sampling", "select_launch_config"]
