"""Our implementation of the 3-D frontalization of Ferrari, Lisanti, Berretti and Del Bimbo (ICPR 2016)."""
