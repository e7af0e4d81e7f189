"""Control: closed loops, and the parts of PILCO with the loop that learns a policy from a plant."""

from jplg.control.costs import QuadraticCost, SaturatingCost
from jplg.control.dynamics import GPDynamics
from jplg.control.features import AngleFeatures, Chain, Squash
from jplg.control.policies import LinearPolicy, RBFPolicy
from jplg.control.rollouts import Task, moment_rollout, pathwise_rollouts
from jplg.control.search import policy_search

__all__ = [
    "AngleFeatures",
    "Chain",
    "GPDynamics",
    "LinearPolicy",
    "QuadraticCost",
    "RBFPolicy",
    "SaturatingCost",
    "Squash",
    "Task",
    "moment_rollout",
    "pathwise_rollouts",
    "policy_search",
]
