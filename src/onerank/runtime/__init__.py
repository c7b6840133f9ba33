"""Agrees on who compiles, binds a program to this rank, and runs it. Capture and lowering load only on a miss."""
