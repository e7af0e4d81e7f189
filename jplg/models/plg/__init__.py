"""The predictive linear-Gaussian model. Read `model.py` first, then `skyline.py` and `realisation.py`."""

from jplg.models.plg.model import PLG

__all__ = ["PLG"]
