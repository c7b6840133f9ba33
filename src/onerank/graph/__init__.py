"""The graph that capture records and lowering rewrites, and its printed form, which is Python."""
