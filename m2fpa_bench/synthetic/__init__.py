"""A procedural 3-D head model, its software renderer, and the datasets that are generated with them.

`person` draws a subject's parameters, `head` builds the geometry, `paint` the textures, and `render` and `raster` draw
the mesh. `release` writes a synthetic dataset in M2FPA's layout, which `demo` scores. `fit` adapts the model to a real
frontal photograph, from which `profiles` renders other poses.
"""
