"""Estimates a program's memory, and recomputes what it takes to meet a budget."""
