"""The CPU's fast paths, on NumPy arrays. None imports PyTorch, and tests hold each to it."""
