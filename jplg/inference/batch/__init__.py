"""Running a batch: its layout, its blocks and devices, and its failures."""
