"""`dtx init`: writes a first spec for a model, for the user to edit."""
