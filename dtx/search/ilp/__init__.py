"""The choice of shardings as an integer linear program, and its solver."""
