"""The `tile` pass: has each device go through its largest tensors tile by tile, in loops.

Memory falls only if a tile passes through many ops before the next begins. So a tile has margins,
which its neighbours compute too, where devices would exchange a halo at each op.

Before:

    %0 = Conv2D(x, w0)
    %1 = Conv2D(%0, w1)
    %2 = Max(%1)
    %3 = RealDiv(%1, %2)

After, `%0` never exists in full. The maximum needs all tiles, and so ends the loop:

    %1, %2 = Tiles(x, w0, w1)
    %3 = RealDiv(%1, %2)

`choosing.py` is the entry point. It compares a few outcomes of `grouping.py`, which decides what
each loop computes. That builds on:

- `extents.py`: the part of a dimension that tiles divide, through labels and reshapes;
- `reach.py`: the dimensions to which the inputs' tiles lead;
- `runs.py`: the indices of each tile, as formulas in the tile's number;
- `ops.py` and `tile_expansion.py`: one op on one tile, by the op's own sharding rule;
- `requests.py`: the tile of an op that a loop needs;
- `loops.py` and `slicing.py`: the steps of one loop;
- `concatenations.py`: a rewrite of those steps that lowers their peak.
"""
