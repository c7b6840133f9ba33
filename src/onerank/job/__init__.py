"""What the ranks of a job tell each other through its Store: who compiles, who is ready, and who is alive."""
