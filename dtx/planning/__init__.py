"""Turns an analysed model and a spec into a Plan: the Program that the devices run, and its costs.

`plan.make_plan` is the entry point. It takes these steps, in order:

1. `resolve/` matches the spec against the model. That gives the pinned layouts, the explicit
   placements, a sample for each dynamic size, and the constraints between tensors' shardings.
2. `propagate/` infers the sharding of every other tensor from the pins, as GSPMD and Shardy do.
3. `partition/` turns each function's graph into one SPMD Program, with explicit collectives.
4. `placing/` runs only for pipeline stages, micro-batches, experts or a `place` section. It decides
   which devices run each step, and adds the transfers between them.
5. `tiling/` runs only for inputs with tiles. It puts chains of steps into loops over those.
6. `scheduling.py` decides how each collective is carried out.
7. `cost/` counts the bytes moved, the arithmetic, the peak memory and the time. The earlier steps
   also use it to choose between alternatives. `guesses.py` tells which costs depend on a guess.

`programs.py` drives steps 2 to 4. Steps 3 to 6 are the Program's five passes: partition,
chain_sums, place, tile and schedule. Set DTX_DUMP_DIR to have the Program written out after each.
"""
