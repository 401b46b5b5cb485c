"""Precomputed reference statistics for FID: an .npz file with the arrays `mu` and `sigma`."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hdgan.metrics.frechet import Gaussian
from hdgan.runtime.errors import UserError, summarize_error

MAX_ARRAY_BYTES = 2**26  # Twice the size of a 2048 x 2048 float64 covariance matrix.
COVARIANCE_TOLERANCE = 1e-4  # Relative to the largest entry; covers float32 rounding.


@dataclass(frozen=True)
class ReferenceStatistics:
    path: Path
    sha256: str
    gaussian: Gaussian


def load_reference_statistics(path: Path) -> ReferenceStatistics:
    """Read and validate the file. Object arrays are rejected, so nothing is unpickled."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                mean, covariance = (_read_array(archive, name) for name in ("mu", "sigma"))
        except Exception as error:  # zipfile, zlib and NumPy raise unrelated exception types for corrupt input.
            raise UserError(
                f"{path} is not an .npz file with the floating-point arrays mu and sigma: {summarize_error(error)}."
            ) from None
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if mean.ndim != 1 or not len(mean) or covariance.shape != (len(mean), len(mean)):
        raise UserError(
            f"{path}: mu and sigma must have the shapes [D] and [D, D], not {list(mean.shape)} and "
            f"{list(covariance.shape)}."
        )
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        raise UserError(f"{path}: mu or sigma contains values that are not finite.")
    gaussian = Gaussian.from_moments(mean, covariance)
    # The factor reproduces the matrix only if that is symmetric and positive semidefinite.
    if (gaussian.factor.T @ gaussian.factor - covariance).abs().max() > COVARIANCE_TOLERANCE * covariance.abs().max():
        raise UserError(f"{path}: sigma is not a covariance matrix (symmetric and positive semidefinite).")
    return ReferenceStatistics(path, sha256, gaussian)


def _read_array(archive: zipfile.ZipFile, name: str) -> torch.Tensor:
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > MAX_ARRAY_BYTES:
        raise ValueError(f"{name} has {member.file_size:,} bytes; the limit is {MAX_ARRAY_BYTES:,}")
    with archive.open(member) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.kind != "f":
        raise ValueError(f"{name} has dtype {array.dtype}")
    return torch.from_numpy(array.astype(np.float64))
