"""Standard units for estimation, and the way back to the user's."""

from typing import NamedTuple

import numpy as np

from jplg.identify.episodes import Episodes
from jplg.identify.kalman_numpy import System


class Units(NamedTuple):
    """The mean and standard deviation of each channel and each input."""

    y_mean: np.ndarray
    y_scale: np.ndarray
    u_mean: np.ndarray
    u_scale: np.ndarray

    @classmethod
    def of(cls, episodes: Episodes) -> "Units":
        y, u = episodes.y[episodes.running], episodes.u[episodes.running]
        spread = u.std(axis=0)
        return cls(
            np.nanmean(y, axis=0), np.nanstd(y, axis=0), u.mean(axis=0), np.where(spread > 0, spread, 1)
        )

    def standardise(self, episodes: Episodes) -> Episodes:
        u = (episodes.u - self.u_mean) / self.u_scale * episodes.running[..., None]
        return Episodes((episodes.y - self.y_mean) / self.y_scale, u)

    @property
    def inverse(self) -> "Units":
        """Those whose `restore` takes a model to standard units."""
        return Units(
            -self.y_mean / self.y_scale, 1 / self.y_scale, -self.u_mean / self.u_scale, 1 / self.u_scale
        )

    def restore(self, model: System) -> System:
        """The model of the original data. Its state stays in standard units, which float32 holds best."""
        scale = self.y_scale[:, None]
        B, D = model.B / self.u_scale, scale * model.D / self.u_scale
        return model._replace(
            B=B,
            H=scale * model.H,
            D=D,
            R=scale * model.R * scale.T,
            cross_cov=model.cross_cov * scale.T,
            state_offset=model.state_offset - B @ self.u_mean,
            observation_offset=self.y_mean + self.y_scale * model.observation_offset - D @ self.u_mean,
        )
