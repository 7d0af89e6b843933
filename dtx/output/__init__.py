"""The output folder of `dtx expand`: writing it safely, reading it, and gathering its weights.

Start at `publishing.py`. `writing.py` writes the files, and `folder.py` reads them.
"""
