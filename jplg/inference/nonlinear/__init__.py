"""The verbs for models that are functions, and for methods that are not exact."""
