"""What holds whatever the mesh: shapes, folded shape arithmetic, and the order of effects."""
