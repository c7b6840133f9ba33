"""Stands in for a GPU, so that `onerank precompile --gpu` can run a CUDA script on a machine that has none."""
