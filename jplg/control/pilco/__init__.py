"""Model-based policy search in the manner of PILCO (Deisenroth and Rasmussen, 2011)."""
