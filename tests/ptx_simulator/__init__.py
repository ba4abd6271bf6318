"""Runs the PTX of Triton and nvcc kernels on the CPU. See README.md."""
