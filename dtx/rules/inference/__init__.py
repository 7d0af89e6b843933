"""What ops reveal before anything runs: constant values, index locality, and loop structure."""
