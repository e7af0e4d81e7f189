"""Trajectory optimisation by differential dynamic programming, with limits and implicit derivatives."""
