"""The model, spec and inputs that `dtx example` writes."""
