"""Faster ways to the answers of the scan. Each gives those answers, or declines."""
