"""Schemes: each is a kind of belief, with the step that filters it."""
