"""Runs a step once on fake tensors, with the rank as a symbol, and records what it does."""
