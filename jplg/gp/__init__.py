"""Gaussian-process regression, its exact moments under a Gaussian input, and draws of whole functions."""
