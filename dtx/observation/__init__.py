"""Implements `dtx init --inputs`: profiles one real call, for numbers that costs would guess."""
