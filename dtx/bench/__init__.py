"""Implements `dtx bench`, which times an expanded model against its original."""
