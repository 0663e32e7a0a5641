"""Statistical comparison of results: paired tests, groups of training seeds, verdicts, and the regression gate."""
