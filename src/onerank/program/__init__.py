"""What a compiled program consists of, as plain data. Nothing here imports PyTorch."""
