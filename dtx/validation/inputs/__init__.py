"""Makes up inputs that a model is likely to accept, for validation where the user gives none."""
