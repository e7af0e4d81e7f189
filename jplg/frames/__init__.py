"""Long pandas tables to batches, and results back to labelled tables."""

from jplg.frames.reading import Batch, from_frame
from jplg.frames.writing import to_frame

__all__ = ["Batch", "from_frame", "to_frame"]
