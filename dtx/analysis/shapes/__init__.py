"""Shape inference with symbolic sizes, and the checks that dynamic sizes need at run time."""
