"""Models: each supplies the two conditionals of a time step, or the functions behind them."""

from jplg.models.nonlinear import Nonlinear
from jplg.models.state_space import LinearModel
from jplg.models.switching import Switching

Model = LinearModel | Nonlinear | Switching
"""Whatever the verbs take as a model, for annotations and `isinstance`."""
