"""What the rules of several op families share."""
