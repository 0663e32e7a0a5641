"""The code that the 3-D methods share: a morphable head model, 68 landmarks, and the fit of one to the other."""
