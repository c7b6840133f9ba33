"""Draws jobs on real gloo ranks, and compares each with plain PyTorch."""
