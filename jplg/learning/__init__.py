"""Maximum likelihood from a given start: `refine`, EM, constraints and standard errors."""
