"""Numba kernels for the network on a CPU. Tests compare each with plain PyTorch."""
