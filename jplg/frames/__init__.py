"""Long tables of pandas or polars: to forecasts for every id, or to batches and back."""

from jplg.frames.fleet import Fleet, fit
from jplg.frames.reading import Batch, from_frame
from jplg.frames.scores import Scores
from jplg.frames.writing import to_frame

__all__ = ["Batch", "Fleet", "Scores", "fit", "from_frame", "to_frame"]
