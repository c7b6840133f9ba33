"""What each op does. Our own have their kernels here, and a loaded program needs nothing else."""
