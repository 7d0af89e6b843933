"""`dtx plan`: searches for the mesh and the layouts with the lowest estimated time for a call."""
