"""Differentiable filtering in JAX.

A time step is two affine-Gaussian conditionals: observe, then advance. A model supplies them, or the
functions behind them; a method turns a function into one; each verb scans over that step. The step itself
is `jplg.core.gaussian`. Only the names listed here are public.
"""

from jplg import (
    control,
    datasets,
    exporting,  # noqa: F401
    frames,
    plot,
    structural,
)
from jplg.control.closed_loop import Rollout, closed_loop
from jplg.control.expected_cost import expected_cost
from jplg.control.linearize import linearize
from jplg.control.lqr import Regulator, lqr
from jplg.control.planner import MPC, MPCState, Plan
from jplg.control.planning import ilqr, mpc
from jplg.core.lyapunov import solve_lyapunov
from jplg.core.moments import Moments
from jplg.core.riccati import solve_riccati
from jplg.core.status import Status
from jplg.diagnostics.backtest import Backtest, backtest
from jplg.diagnostics.consistency import Consistency, nees
from jplg.diagnostics.export import Exported, to_system
from jplg.diagnostics.predictions import Prediction, predict_ahead, simulate
from jplg.diagnostics.residuals import Residuals, check_residuals
from jplg.diagnostics.responses import frequency_response, impulse_response, poles, step_response
from jplg.gp.model import GP
from jplg.identify.ce import ce
from jplg.identify.fit import fit
from jplg.identify.iv import Order, choose_order, iv
from jplg.identify.result import Fitted, Trial
from jplg.identify.structural.components import Component, components
from jplg.identify.structural.result import StructuralFit
from jplg.inference.backends.choose import using
from jplg.inference.belief import Belief
from jplg.inference.data import by_step
from jplg.inference.innovations import Innovation
from jplg.inference.online import initial_belief, innovation, predict, update
from jplg.inference.propagation import expected_utility, moments, propagate
from jplg.inference.results import (
    Estimates,
    Expectation,
    Filtered,
    Forecast,
    Propagated,
    Smoothed,
    Trajectory,
    Transformed,
)
from jplg.inference.steady_state import SteadyState, steady_state
from jplg.inference.verbs import (
    filter,
    forecast,
    log_likelihood,
    sample,
    sample_posterior,
    smooth,
    which_path,
)
from jplg.inference.weighted_beliefs import EnsembleBelief, ParticleBelief, SwitchingBelief
from jplg.learning.constraints import Bounded, Positive, PositiveDefinite, Stochastic
from jplg.learning.em import em
from jplg.learning.parametric import maximize_likelihood
from jplg.learning.refine import refine
from jplg.learning.result import FitStatus, Refined
from jplg.learning.trainable import Trainable
from jplg.learning.uncertainty import StandardErrors, standard_errors
from jplg.methods.base import Method
from jplg.methods.ensemble import Ensemble, Localization
from jplg.methods.extended import Extended
from jplg.methods.laplace import Laplace
from jplg.methods.matching import GaussianMethod, MomentMatching
from jplg.methods.options import Gated, Iterated
from jplg.methods.particles import Particles
from jplg.methods.sigma import Cubature, GaussHermite, SigmaPoints, Unscented
from jplg.models import Model
from jplg.models.batches import stack
from jplg.models.continuous import discretize
from jplg.models.densities import Bernoulli, NegativeBinomial, Poisson, StudentT
from jplg.models.functions import NonAdditive, WithMoments
from jplg.models.lds import LDS
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary
from jplg.models.nonlinear import Nonlinear
from jplg.models.plg import PLG
from jplg.models.plg.validity import InvalidPLG
from jplg.models.state_space import LinearModel
from jplg.models.switching import Switching
from jplg.models.with_density import with_density
from jplg.storage import load, save

__all__ = [
    "GP",
    "LDS",
    "MPC",
    "PLG",
    "Backtest",
    "Belief",
    "Bernoulli",
    "Bounded",
    "Component",
    "Consistency",
    "Cubature",
    "Diagonal",
    "Diffuse",
    "Ensemble",
    "EnsembleBelief",
    "Estimates",
    "Expectation",
    "Exported",
    "Extended",
    "Filtered",
    "FitStatus",
    "Fitted",
    "Forecast",
    "Gated",
    "GaussHermite",
    "GaussianMethod",
    "Innovation",
    "InvalidPLG",
    "Iterated",
    "Laplace",
    "LinearModel",
    "Localization",
    "MPCState",
    "Method",
    "Model",
    "MomentMatching",
    "Moments",
    "NegativeBinomial",
    "NonAdditive",
    "Nonlinear",
    "Order",
    "ParticleBelief",
    "Particles",
    "PerStep",
    "Plan",
    "Poisson",
    "Positive",
    "PositiveDefinite",
    "Prediction",
    "Propagated",
    "Refined",
    "Regulator",
    "Residuals",
    "Rollout",
    "SigmaPoints",
    "Smoothed",
    "StandardErrors",
    "Stationary",
    "Status",
    "SteadyState",
    "Stochastic",
    "StructuralFit",
    "StudentT",
    "Switching",
    "SwitchingBelief",
    "Trainable",
    "Trajectory",
    "Transformed",
    "Trial",
    "Unscented",
    "WithMoments",
    "backtest",
    "by_step",
    "ce",
    "check_residuals",
    "choose_order",
    "closed_loop",
    "components",
    "control",
    "datasets",
    "discretize",
    "em",
    "expected_cost",
    "expected_utility",
    "filter",
    "fit",
    "forecast",
    "frames",
    "frequency_response",
    "ilqr",
    "impulse_response",
    "initial_belief",
    "innovation",
    "iv",
    "linearize",
    "load",
    "log_likelihood",
    "lqr",
    "maximize_likelihood",
    "moments",
    "mpc",
    "nees",
    "plot",
    "poles",
    "predict",
    "predict_ahead",
    "propagate",
    "refine",
    "sample",
    "sample_posterior",
    "save",
    "simulate",
    "smooth",
    "solve_lyapunov",
    "solve_riccati",
    "stack",
    "standard_errors",
    "steady_state",
    "step_response",
    "structural",
    "to_system",
    "update",
    "using",
    "which_path",
    "with_density",
]
