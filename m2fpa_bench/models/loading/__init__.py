"""Loading a model from its name or its file.

`spec.resolve_model_spec` parses what the user gave and finds the file, and `load.load_model` then builds the model.
"""
