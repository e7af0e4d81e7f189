"""Judging a model: its predictions, its residuals and its responses."""
