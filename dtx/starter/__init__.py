"""The first spec for a model."""
