"""Maximum likelihood for a sum of parts, on one series or on thousands."""
