"""From a model and a spec to a Plan: shapes, propagation, and the program that the devices run."""
