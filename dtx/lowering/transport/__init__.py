"""Collectives, lowered to ordinary edges between nodes on different devices."""
