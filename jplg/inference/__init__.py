"""The verbs: each is a scan over one step, run across a batch."""
