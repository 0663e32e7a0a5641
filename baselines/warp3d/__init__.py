"""Frontalization by warping over a fixed 3-D head: `warp3d`, and `warp3d-net`, which adds a learned correction."""
