"""The methods that the toolkit measures, one package each, and the reproductions of the M2FPA paper's tables."""
