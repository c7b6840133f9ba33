"""Rank arithmetic that works the same on ints and on symbols: shards, redistribution, random numbers, grouped matmul."""
