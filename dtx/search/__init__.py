"""`dtx plan`: searches for the mesh and the layouts with the lowest estimated time for a call.

Start at `searching.py`. `on_mesh.py` searches one mesh, with the integer program in `ilp/`.
"""
