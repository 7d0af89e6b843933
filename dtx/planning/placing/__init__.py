"""Pipeline stages, `place` entries and experts: deciding which devices run each step.

Partitioning gives a Program in which every device runs every step. Placing restricts steps to some
indices of a mesh axis, one axis at a time. `placer.py` drives it, and uses the rest in this order:

- `chain_sums.py` breaks up sums of many tensors, so that each addition can be placed by itself.
- `dataflow.py` views the Programs of all functions as one dataflow graph.
- `colocation.py` groups what must run together, and finds what is best recomputed.
- `layers.py` puts the layers in order, and `stages.py` and `balance.py` divide them into stages.
- `min_cut.py` places everything else so that the fewest bytes move.
- `sending.py` writes the result into the Programs, and adds the Send steps.

`experts.py` runs beforehand, and finds placements that the spec implies but does not give.
"""
