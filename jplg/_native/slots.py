"""The kernel's interface, which native/call.h states in C++."""

VERSION = 2

VERBS = ("log_likelihood", "scores", "filter", "forecast", "smooth", "stationary")

ARGUMENTS = (
    *("A", "H", "Q", "R", "R_variances", "cross_cov", "noise_root"),
    *("initial_cov", "initial_root", "directions", "dynamics", "information", "volume"),
    *("initial_scale", "readout_matrix", "readout_cov"),
    *("initial_mean", "sums", "B", "D", "state_offset", "observation_offset", "readout_offset"),
    *("y", "u", "lengths", "initial_status"),
)

FOR_COVARIANCES = frozenset(ARGUMENTS[: ARGUMENTS.index("initial_mean")])
"""The arguments on which the covariances depend, besides the gaps."""

SCORED = (
    *("A", "H", "Q", "R", "R_variances", "cross_cov", "initial_cov", "initial_mean"),
    *("B", "D", "state_offset", "observation_offset", "y", "u"),
)
"""What the log-likelihood can be differentiated by."""

RESULTS = (
    *("log_likelihood", "status", "mean", "cov", "predicted_mean", "predicted_cov"),
    *("observation_mean", "observation_cov", "step_log_likelihood", "innovation", "residual", "lag_one_cov"),
    *("final_mean", "final_root", "final_directions", "final_information", "final_volume", "final_sums"),
    *("final_scale",),
    *(f"by_{name}" for name in SCORED),
)

SLOTS = {name: slot for slot, name in enumerate(ARGUMENTS + RESULTS)}
