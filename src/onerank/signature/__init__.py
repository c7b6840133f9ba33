"""What a call consists of, and whether a program fits it."""
