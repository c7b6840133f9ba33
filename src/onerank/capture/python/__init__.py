"""The step's Python: what it is given, what it reads, and its effects."""
