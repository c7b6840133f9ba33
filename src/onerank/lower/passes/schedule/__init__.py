"""Puts computation between the start of each collective and the first use of its result."""
