"""What can be inferred from ops before anything runs: constants, index locality, loop structure."""
