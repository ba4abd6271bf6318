"""Triton kernels and their launchers, installed as `fastdenoise.triton_kernels`."""
