"""The verbs of linear models on the native CPU kernel."""
