"""The groups of measures that `evaluate` computes. A measure computes one array per image.

Each group is a class with the same two members: `measures`, which are passed to `inference.pipeline.run_measures`
together with those of the other groups, and `collect_results`, which turns the returned values into its results.
`frontality` and `perceptual` hold measures that those groups use.
"""
