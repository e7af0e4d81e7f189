"""Exact inference in linear models."""
