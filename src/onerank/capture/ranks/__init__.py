"""What differs between ranks, and what they send each other."""
