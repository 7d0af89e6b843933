"""`dtx check` and `dtx diff`: comparing a plan with its limits and its baseline, for CI.

Start at `verdict.py`.
"""
