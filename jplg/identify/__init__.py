"""From raw data to a first model, in NumPy: `fit`, CE, instruments and subspace estimates."""
