"""Turn the ways of saying which arrays of a model may change into one mask for each leaf."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jplg.core.checks import ArrayInput, concrete
from jplg.models import Model
from jplg.models.lds import AXES
from jplg.models.markers import Diagonal, Diffuse, PerStep
from jplg.models.plg import PLG
from jplg.models.regression import RegressionLDS
from jplg.models.state_space import LinearModel
from jplg.models.switching import Switching
from jplg.models.with_density import DensityModel

# Wholly free, wholly fixed, or a flag for each entry in row order. Masks are static, hence the tuple.
Mask = bool | tuple[bool, ...]

Selection = str | Collection[str] | Mapping[str, ArrayInput] | Callable | Model | bool | None
"""Some arrays of a model: names, masks by name, a function that picks them, or a model of booleans."""

# The parts of a PLG's realisation behind each of the paper's parameters.
PLG_PARTS = {
    "G": ("A", "H"),
    "J": ("mixing",),
    "L": ("B",),
    "Gamma": ("B",),
    "D": ("D",),
    "Sigma_eta": ("noise_root",),
    "C_eta": ("noise_root",),
    "Sigma_adj": ("extra_root",),
    "mu0": ("initial_mean",),
    "Sigma0": ("initial_root",),
    "state_offset": ("state_offset",),
    "observation_offset": ("observation_offset",),
}
COVARIANCES = ("Q", "R", "initial_cov")


class Layout:
    """Finds where a model's named arrays lie among its leaves."""

    def __init__(self, model: Any):
        self.leaves, structure = jax.tree.flatten(model)
        # One array may serve twice, as Q and as R, so the leaves themselves cannot stand for their places.
        tokens = [jax.ShapeDtypeStruct(np.shape(leaf), np.float32) for leaf in self.leaves]
        self._places = {id(token): place for place, token in enumerate(tokens)}
        self.tree = jax.tree.unflatten(structure, tokens)
        self.parts = self.tree.realisation if isinstance(model, PLG) else self.tree
        # What has arrays by name: the model, its regimes, and their densities.
        self.owners = [self.parts, *getattr(self.parts, "models", ())]
        self.owners += [part.density for part in self.owners if isinstance(part, DensityModel)]

    def nodes(self, *names: str) -> list[Any]:
        return [getattr(owner, name, None) for name in names for owner in self.owners]

    def places(self, node: Any) -> list[int]:
        """The places of the leaves under a node of `tree`."""
        return [self._places[id(leaf)] for leaf in jax.tree.leaves(node) if id(leaf) in self._places]

    def named(self, *names: str) -> list[int]:
        """The places of these attributes of the model, or of a PLG's realisation."""
        return self.places(self.nodes(*names))

    def covariances(self, *names: str) -> list[int]:
        """The places of these covariances, or of all. A function or a `Diagonal` has none."""
        nodes = self.nodes(*names or COVARIANCES)
        return self.places([node for node in nodes if not (callable(node) or isinstance(node, Diagonal))])

    def variances(self, *names: str) -> list[int]:
        """The places of those of these covariances, or of all, that are `Diagonal`."""
        nodes = self.nodes(*names or COVARIANCES)
        return self.places([node for node in nodes if isinstance(node, Diagonal)])

    def probabilities(self) -> list[int]:
        """The places of the arrays whose rows are distributions."""
        return self.named("transition", "initial_probability") if isinstance(self.tree, Switching) else []

    def declared(self, declaration: str, node: Any = None) -> list[int]:
        """The places of the fields that modules list in a class attribute, such as a GP's `fixed_fields`."""
        node = self.tree if node is None else node
        found = self.places([getattr(node, name) for name in getattr(node, declaration, ())])
        for child in jax.tree.leaves(node, is_leaf=lambda item: item is not node):
            if child is not node and child is not None:
                found += self.declared(declaration, child)
        return found

    def per_step(self) -> list[int]:
        """The places of the arrays that vary in time."""
        nodes = jax.tree.leaves(self.tree, is_leaf=lambda node: isinstance(node, PerStep))
        return self.places([node for node in nodes if isinstance(node, PerStep)])


def free_entries(model: Any, trainable: Any, fixed: Any, learn_start: bool) -> tuple[Mask, ...]:
    """A mask for each leaf: what `trainable` selects, or the default, less what `fixed` selects."""
    layout = Layout(model)
    held = layout.declared("fixed_fields")
    held += [place for place, leaf in enumerate(layout.leaves) if not eqx.is_inexact_array(leaf)]
    held += set(range(len(layout.leaves))) - set(layout.places(layout.parts))
    if trainable is None:
        held += layout.per_step()
        if isinstance(start := getattr(model, "initial_cov", None), Diffuse) and start.rest is None:
            held += layout.named("initial_mean")  # It has no effect.
        if isinstance(getattr(model, "linear", model), RegressionLDS):
            held += layout.named("D")  # The states hold the inputs' effect.
        if not learn_start:
            held += layout.named("initial_mean", "initial_cov", "initial_root", "initial_probability")
    wanted = _read("trainable", True if trainable is None else trainable, model, layout)
    unwanted = _read("fixed", False if fixed is None else fixed, model, layout)
    free = [
        yes & ~no & (place not in held) for place, (yes, no) in enumerate(zip(wanted, unwanted, strict=True))
    ]

    if isinstance(model, PLG):
        A, H, noise, initial = (free[place] for place in layout.named("A", "H", "noise_root", "initial_root"))
        if A.all() and noise.all() and not initial.any():
            H[...] = False  # It would only change the basis, through which a held start could still collapse.
    for name in COVARIANCES:
        for place in layout.covariances(name):
            mask = free[place]
            if mask.any() and not mask.all() and not np.array_equal(mask, mask.mT):
                raise ValueError(f"The mask for {name} must be symmetric, like {name}; got {mask.tolist()}.")
    if not any(mask.any() for mask in free):
        raise ValueError("trainable and fixed leave no array of the model free to change.")
    return tuple(
        bool(mask.any()) if mask.all() or not mask.any() else tuple(mask.ravel().tolist()) for mask in free
    )


def as_array(mask: Mask, shape: tuple[int, ...]) -> np.ndarray:
    """A mask with the shape of its leaf."""
    return np.full(shape, mask) if isinstance(mask, bool) else np.reshape(mask, shape)


def count_parameters(model: Any, free: tuple[Mask, ...], channels: int) -> int:
    """The free entries, but no more than the data's distribution can depend on."""
    layout = Layout(model)
    masks = [as_array(mask, np.shape(leaf)) for mask, leaf in zip(free, layout.leaves, strict=True)]
    triangles = layout.covariances(*COVARIANCES, "initial_root", "noise_root", "extra_root")
    counts = [int((np.tril(a) if place in triangles else a).sum()) for place, a in enumerate(masks)]
    core = layout.named("A", "H", "Q", "R", "cross_cov", "noise_root", "mixing", "extra_root")
    for place in layout.probabilities():  # Each row sums to one.
        counts[place] -= int(masks[place].any(-1).sum())
    if not isinstance(model, LinearModel | DensityModel) or any(masks[place].ndim != 2 for place in core):
        return sum(counts)

    def wholly_free(*names: str) -> bool:
        return all(free[place] is True for place in layout.named(*names))

    n, m, k = model.dim, channels, min(model.dim, layout.leaves[layout.named("H")[0]].shape[0])
    dynamics = sum(counts[place] for place in core)
    rest = sum(counts) - dynamics
    if wholly_free("A", "H", "Q", "noise_root", "cross_cov", "B"):
        dynamics -= n * n  # A change of basis.
    if layout.named("state_offset") and layout.named("observation_offset"):
        rest -= n * wholly_free("state_offset", "observation_offset")  # A change of origin.
    innovations_form = 2 * n * k + (m - k) * k + m * (m + 1) // 2
    return min(dynamics, innovations_form) + rest


def _read(argument: str, selection: Any, model: Any, layout: Layout) -> list[np.ndarray]:
    """The entries that one selection names, leaf by leaf."""
    masks: list[Any] = [False] * len(layout.leaves)
    if isinstance(selection, bool | type(model)):
        try:
            masks = jax.tree.leaves(jax.tree.broadcast(selection, model))
        except ValueError as error:
            raise ValueError(
                f"{argument} must have the model's structure, with booleans as leaves."
            ) from error
    elif isinstance(selection, str | Mapping | list | tuple | set | frozenset):
        names = [selection] if isinstance(selection, str) else selection
        for name in names:
            mask = selection[name] if isinstance(selection, Mapping) else True
            if isinstance(model, PLG) and np.ndim(mask):
                raise ValueError(
                    f"{argument} cannot select entries of a PLG's {name}, which is a derived view. "
                    "Build the PLG from your own parameters with jplg.maximize_likelihood."
                )
            for place in _lookup(argument, name, model, layout):
                masks[place] = mask
    elif callable(selection):
        masks = _apply(argument, selection, layout)
    else:
        raise TypeError(
            f"{argument} must be names, a dict from names to masks, a function that picks arrays, "
            f"or a model of booleans; got {type(selection).__name__}."
        )
    return [_check(argument, mask, np.shape(leaf)) for mask, leaf in zip(masks, layout.leaves, strict=True)]


def _lookup(argument: str, name: Any, model: Any, layout: Layout) -> list[int]:
    parts: Mapping[str, tuple[str, ...]] = PLG_PARTS
    if not isinstance(model, PLG):
        fields = [field for owner in layout.owners for field in vars(owner)]
        fields += [*AXES, "density"] * any(isinstance(owner, DensityModel) for owner in layout.owners)
        parts = {field.lstrip("_"): (field.lstrip("_"),) for field in fields}
    known = [key for key in parts if layout.named(*parts[key])]
    # Holding what is not there is harmless, and lets one list serve models with and without inputs.
    if name not in (parts if argument == "fixed" else known):
        raise ValueError(f"{argument} names {name!r}, but the arrays of this model are {', '.join(known)}.")
    return layout.named(*parts[name])


def _apply(argument: str, function: Any, layout: Layout) -> list[Any]:
    """Read `lambda model: (model.Q, model.R)`, or a test of one leaf such as `equinox.is_array`."""
    try:
        picked = function(layout.tree)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{argument} must pick whole arrays, as in lambda model: (model.Q, model.R). For entries use a "
            "dict of masks, and for a PLG's parameters their names."
        ) from error
    if isinstance(picked, bool):
        return [function(leaf) for leaf in layout.leaves]
    if isinstance(picked, type(layout.tree)) and not layout.places(picked):
        return jax.tree.leaves(picked)
    places = layout.places(picked)
    if not places:
        raise ValueError(f"{argument} picked no array of the model; it returned {picked!r}.")
    return [place in places for place in range(len(layout.leaves))]


def _check(argument: str, mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    if not concrete(mask):
        raise TypeError(
            f"{argument} is traced, but must be known. Close over it, and build masks with NumPy."
        )
    mask = np.asarray(mask)
    if not np.isin(mask, (0, 1)).all():
        raise TypeError(f"{argument} must hold booleans; got {mask.tolist()}.")
    try:
        return np.broadcast_to(mask.astype(bool), shape)
    except ValueError:
        raise ValueError(
            f"{argument} has a mask of shape {mask.shape} for an array of shape {shape}."
        ) from None
