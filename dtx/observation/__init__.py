"""Implements `dtx init --inputs`: profiles one real call, for numbers that costs would guess.

Start at `observing.py`.
"""
