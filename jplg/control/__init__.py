"""Control: closed loops, and the parts of PILCO with the loop that learns a policy from a plant."""

from jplg.control.pilco.costs import QuadraticCost, SaturatingCost
from jplg.control.pilco.dynamics import GPDynamics
from jplg.control.pilco.features import AngleFeatures, Chain, Squash
from jplg.control.pilco.policies import LinearPolicy, RBFPolicy
from jplg.control.pilco.rollouts import GaussianRollout, Rollouts, Task, moment_rollout, pathwise_rollouts
from jplg.control.pilco.search import SearchResult, policy_search

__all__ = [
    "AngleFeatures",
    "Chain",
    "GPDynamics",
    "GaussianRollout",
    "LinearPolicy",
    "QuadraticCost",
    "RBFPolicy",
    "Rollouts",
    "SaturatingCost",
    "SearchResult",
    "Squash",
    "Task",
    "moment_rollout",
    "pathwise_rollouts",
    "policy_search",
]
