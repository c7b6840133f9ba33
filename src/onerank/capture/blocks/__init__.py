"""Traces a block that a model repeats once, and copies its ops for the other calls."""
