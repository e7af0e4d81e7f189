"""Saving and loading models that hold no functions. The format is described in docs/file-format.md."""

import dataclasses
import io
import json
import lzma
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jplg.core.backend import to_jax
from jplg.core.checks import concrete
from jplg.core.matrices import read_arrays
from jplg.core.precision import public_builder
from jplg.core.pytrees import replaced
from jplg.frames import Fleet, stored
from jplg.gp.model import GP
from jplg.models import lds
from jplg.models.densities import READY_MADE
from jplg.models.lds import LDS
from jplg.models.markers import Diagonal, Diffuse, PerStep, Stationary
from jplg.models.nonlinear import Nonlinear
from jplg.models.plg import PLG, realisation
from jplg.models.plg.realisation import Realisation
from jplg.models.plg.skyline import as_skyline, observed
from jplg.models.regression import RegressionLDS
from jplg.models.switching import Switching
from jplg.models.with_density import DensityModel, of_linear, ready_made, with_density

FORMAT, VERSION, HEADER = "jplg", 3, "header.json"

# All that zipfile, json, NumPy and the constructors raise on bytes that are not what they should be.
_DAMAGE = (
    *(
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        tokenize.TokenError,
        SyntaxError,
        EOFError,
        OSError,
        OverflowError,
    ),
    *(LookupError, RuntimeError, TypeError, ValueError),
)
_LARGEST_HEADER = 2**24  # Bytes. A skyline of a million pairs fits.

Arrays = dict[str, Any]
Storable = LDS | PLG | Switching | DensityModel | Fleet


def save(path: str | os.PathLike, model: Storable) -> None:
    """Write a model, or a batch of one, to a file that `load` reads back exactly.

    The file is a zip archive of NumPy arrays with a JSON header; it holds no code. It takes the place of an
    older file only once it is complete, so a crash leaves that one whole. No suffix is added to `path`.

    Args:
        path: The file to write, in a folder that exists.
        model: An `LDS`, a `PLG`, a linear `Switching`, a model `with_density` of a ready-made density, or
            a `frames.Fleet`.

    Example:
        >>> import pathlib, tempfile
        >>> level = jplg.LDS(A=1, H=1, Q=0.5, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jplg.save(pathlib.Path(folder, "level.jplg"), level)
        ...     print(jplg.load(pathlib.Path(folder, "level.jplg")).Q)
        [[0.5]]
    """
    if isinstance(model, Switching) and not all(isinstance(regime, LDS) for regime in model.models):
        raise TypeError("A Switching model can be saved only if each of its models is an LDS.")
    if isinstance(model, Nonlinear | GP) and type(ready_made(model)) not in READY_MADE.values():
        raise TypeError(
            f"A {type(model).__name__} holds functions, which a model file cannot. Store its arrays with "
            "equinox.tree_serialise_leaves, and restore them into a model that your code builds."
        )
    if not isinstance(model, Storable):
        call = "save(path, result.model)" if hasattr(model, "model") else "save(path, model)"
        raise TypeError(f"model must be an LDS, a PLG or a Fleet, got {type(model).__name__}. Call {call}.")
    if not concrete(model):
        raise ValueError(
            "model is traced, so it has no values to save; call save outside jit, vmap and grad."
        )
    if not isinstance(model, Fleet):
        getattr(model, "linear", model).check()
    header, arrays = next(describe(model) for kind, describe in _DESCRIBERS if isinstance(model, kind))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        # A bare ZipInfo has a fixed date, so that equal models give equal files.
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps({"format": FORMAT, "version": VERSION} | header))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array), allow_pickle=False)
    _replace(Path(path).resolve(), content.getvalue())


def load(path: str | os.PathLike) -> Storable:
    """Read a model that `save` wrote. It has every digit of the file.

    Args:
        path: A file that `save` wrote.

    Returns:
        The model, checked as its constructor checks it.

    Raises:
        ValueError: If the file is truncated, damaged, not a model file, or from a newer version of jplg.

    Example:
        >>> import pathlib, tempfile
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jplg.save(path := pathlib.Path(folder, "level.jplg"), level)
        ...     print(type(jplg.load(path)).__name__)
        LDS
    """
    with Path(path).open("rb") as file:
        archive, header = _open(path, file)
        try:
            arrays = {name: _read_array(archive, name) for name in header["arrays"]}
        except _DAMAGE as error:
            raise _invalid(path, error) from error
    try:
        return _build(header, arrays)
    except _DAMAGE as error:
        raise _invalid(path, error) from error


@public_builder
def _build(header: dict[str, Any], arrays: Arrays) -> Any:
    return _BUILDERS[header["model"]](header, arrays)


def _invalid(path: str | os.PathLike, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged, or does not hold a valid model: {error!r}")


def _open(path: str | os.PathLike, file: BinaryIO) -> tuple[zipfile.ZipFile, dict[str, Any]]:
    """The archive and its header. Nothing else is read, so a large foreign file is refused at once."""
    beginning = file.read(30 + len(HEADER))  # A zip archive names its first member at byte 30.
    try:
        archive = zipfile.ZipFile(file)
        with archive.open(HEADER) as member:
            header = json.loads(member.read(_LARGEST_HEADER))
        ours, newer = header["format"] == FORMAT, header["version"] > VERSION
    except _DAMAGE as error:
        cut = beginning[30:] == HEADER.encode()
        fault = "is truncated or damaged" if cut else "is not a jplg model file"
        raise ValueError(f"{path} {fault}; load needs a whole file written by jplg.save.") from error
    if not ours:
        raise ValueError(f"{path} is not a jplg model file; its format is {header['format']!r}.")
    if newer:
        raise ValueError(
            f"{path} has format version {header['version']}, which is newer than the version {VERSION} that "
            "this jplg reads. Upgrade jplg."
        )
    return archive, header


def _replace(path: Path, content: bytes) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must be in a folder that exists, got {path}.")
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else ValueError)(
            f"path must be a regular file or a new name, got {path}, which saving would replace."
        )
    draft = path.with_name(f".jplg-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """NumPy would allocate whatever shape the member claims, so the claim is checked against its size."""
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(member)
        size = archive.getinfo(f"{name}.npy").file_size - member.tell()
        if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"{name} claims {shape} entries of type {dtype}, in {size} bytes")
        array = np.frombuffer(member.read(), dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(array.dtype.newbyteorder("="))


def _describe_lds(model: LDS) -> tuple[dict[str, Any], Arrays]:
    fields = {name: getattr(model, name) for name in lds.AXES}
    if diagonal := isinstance(fields["R"], Diagonal):
        fields["R"] = fields["R"].variances
    diffuse: Any = None
    if isinstance(start := model.initial_cov, Diffuse):
        diffuse, fields["initial_cov"] = "all" if start.states is None else start.states, start.rest
    arrays = {
        name: field.array if isinstance(field, PerStep) else field
        for name, field in fields.items()
        if field is not None and not isinstance(field, Stationary)
    }
    header = {
        "model": "LDS",
        "arrays": list(arrays),
        "per_step": [name for name, field in fields.items() if isinstance(field, PerStep)],
        "diffuse": diffuse,
        "stationary": isinstance(fields["initial_cov"], Stationary),
    }
    if isinstance(model, RegressionLDS):
        header |= {"model": "RegressionLDS", "coefficients": model.coefficients}
    return header | ({"diagonal": True} if diagonal else {}), arrays


def _build_lds(header: dict[str, Any], arrays: Arrays) -> LDS:
    fields = arrays | {name: PerStep(arrays[name]) for name in header["per_step"]}
    start = Stationary() if header["stationary"] else fields.get("initial_cov")
    if (diffuse := header["diffuse"]) is not None:
        start = Diffuse(None if diffuse == "all" else diffuse, start)
    fields |= {"initial_cov": start} | ({"R": Diagonal(fields["R"])} if header.get("diagonal") else {})
    return LDS(**fields) if header["model"] == "LDS" else RegressionLDS(header["coefficients"], **fields)


def _describe_plg(model: PLG) -> tuple[dict[str, Any], Arrays]:
    fields = {field.name: getattr(model.realisation, field.name) for field in dataclasses.fields(Realisation)}
    arrays = {
        name: array
        for name, array in (fields | {"adjustment": model._adjustment}).items()
        if array is not None
    }
    header = {"model": "PLG", "arrays": list(arrays), "skyline": model.skyline}
    return header | {"offsets_apart": model._offsets_apart}, arrays


def _build_plg(header: dict[str, Any], arrays: Arrays) -> PLG:
    others = arrays["mixing"].shape[-2] if "mixing" in arrays or "extra_root" in arrays else 0
    if others and "extra_root" not in arrays:
        raise KeyError("extra_root")
    skyline = as_skyline(header["skyline"], arrays["H"].shape[-2] + others)
    n, k = len(skyline), len(observed(skyline))
    axes = realisation.AXES | {"adjustment": "kk"}
    sizes = {"n": n, "k": k, "p": k + n, "m": k + others}
    arrays = read_arrays(sizes, **{name: (array, axes[name]) for name, array in arrays.items()})
    adjustment = arrays.pop("adjustment", None)
    return PLG._of(skyline, Realisation(**arrays), None, adjustment, bool(header["offsets_apart"]))


def _describe_switching(model: Switching) -> tuple[dict[str, Any], Arrays]:
    chain = {"transition": model.transition, "initial_probability": model.initial_probability}
    arrays, headers = {name: array for name, array in chain.items() if array is not None}, []
    for place, regime in enumerate(model.models):
        assert isinstance(regime, LDS)
        header, own = _describe_lds(regime)
        arrays |= {f"{place}/{name}": array for name, array in own.items()}
        headers.append(header)
    return {"model": "Switching", "arrays": list(arrays), "models": headers}, arrays


def _build_switching(header: dict[str, Any], arrays: Arrays) -> Switching:
    models = [
        _build_lds(own, {name: arrays[f"{place}/{name}"] for name in own["arrays"]})
        for place, own in enumerate(header["models"])
    ]
    return Switching(models, arrays["transition"], arrays.get("initial_probability"))


def _describe_density(model: DensityModel) -> tuple[dict[str, Any], Arrays]:
    linear, arrays = _describe_lds(model.linear)
    arrays |= (own := {name: getattr(model.density, name) for name in model.density.positive_fields})
    ranks = model._function_ranks[len(model._function_ranks) - len(own) :] or [a.ndim for a in own.values()]
    header = {"model": "DensityModel", "arrays": list(arrays), "linear": linear}
    return header | {"density": type(model.density).__name__, "ranks": ranks}, arrays


def _build_density(header: dict[str, Any], arrays: Arrays) -> DensityModel:
    linear = _build_lds(header["linear"], {name: arrays[name] for name in header["linear"]["arrays"]})
    kind, ranks = READY_MADE[header["density"]], header["ranks"]
    own = {name: arrays[name] for name in kind.positive_fields}
    # The checks see the first of a batch, and then the range of every entry.
    with_density(
        linear, kind(*(a[(0,) * (a.ndim - rank)] for a, rank in zip(own.values(), ranks, strict=True)))
    )
    return of_linear(linear, replaced(kind(*map(np.ravel, own.values())), **to_jax(own)), ranks)


_DESCRIBERS: list[tuple[type, Callable[..., Any]]] = [
    (LDS, _describe_lds),
    (PLG, _describe_plg),
    (Switching, _describe_switching),
    (DensityModel, _describe_density),
    (Fleet, stored.describe),
]
_BUILDERS: dict[str, Callable[..., Any]] = {
    "LDS": _build_lds,
    "RegressionLDS": _build_lds,
    "PLG": _build_plg,
    "Switching": _build_switching,
    "DensityModel": _build_density,
    "Fleet": stored.build,
}
