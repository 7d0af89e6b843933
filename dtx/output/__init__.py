"""The output folder of `dtx expand`: writing it safely, reading it, and gathering its weights."""
