"""The number of this release. CONTRIBUTING.md says when it rises."""

__version__ = "0.3.0"
