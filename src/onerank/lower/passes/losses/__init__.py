"""Computes a head, its loss and their gradients some rows at a time."""
