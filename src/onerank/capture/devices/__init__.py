"""Streams, kernels and memory, where a step reaches past PyTorch's dispatcher."""
