"""Translating each kind of StableHLO op into nodes of the IR."""
