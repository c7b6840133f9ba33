"""Kernels for the regions, from Inductor and the C++ compiler."""
