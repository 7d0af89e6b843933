"""The costs of a Program: bytes moved, arithmetic, peak memory and time."""
