"""Rank arithmetic on ints and symbols alike: shards, redistribution, random numbers and grouped matmul."""
