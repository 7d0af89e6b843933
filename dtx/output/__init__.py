"""The folder of an expanded model: written, read, and joined into a checkpoint again."""
