"""The subcommands. Each parses its options, calls the rest of dtx, and prints the result."""
