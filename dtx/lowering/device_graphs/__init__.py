"""Writing a Program's steps as the nodes of each device and of the host."""
