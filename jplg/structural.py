"""Models that are sums of parts, for `jplg.fit(y, u, structure=...)`.

Trend() + Season(12) + Regression()
ARIMA((0, 1, 1), seasonal=(0, 1, 1, 12))
"""

from jplg.models.regression import RegressionLDS
from jplg.models.structural.arima import ARIMA
from jplg.models.structural.factors import Factors
from jplg.models.structural.regression import Regression
from jplg.models.structural.structure import Constant, Noise, Structure
from jplg.models.structural.unobserved import Cycle, Level, Season, Trend

__all__ = [
    "ARIMA",
    "Constant",
    "Cycle",
    "Factors",
    "Level",
    "Noise",
    "Regression",
    "RegressionLDS",
    "Season",
    "Structure",
    "Trend",
]
