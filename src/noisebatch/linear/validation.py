"""Checks that stand between a user's input and kernels, which check nothing."""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from noisebatch.errors import InputError
from noisebatch.linear.compiling import Floats

SMALL = 10**6
MAX_ENTRIES = 2**28  # 2 GB for an array of weights or margins, and a solver holds about ten


def checked_data(estimator: Any, matrix: Any, targets: Any, **options: bool) -> tuple[Any, Any]:
    """A C-ordered array or a CSR matrix with sorted, distinct indices, and the targets."""
    if sparse.issparse(matrix) and matrix.format in ("csr", "csc"):
        _check_indices(matrix)
    if _already_sound(matrix, targets):
        estimator.n_features_in_ = matrix.shape[1]
        vars(estimator).pop("feature_names_in_", None)
    else:
        floats = [np.float64, np.float32]
        matrix, targets = validate_data(
            estimator, matrix, targets, accept_sparse="csr", dtype=floats, **options
        )
    if not sparse.issparse(matrix):
        return np.ascontiguousarray(matrix), targets
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix, targets


def _already_sound(matrix: Any, targets: Any) -> bool:
    """Whether small arrays need no more checks: scikit-learn's would take as long as the fit."""
    values = matrix.data if type(matrix) in (sparse.csr_array, sparse.csr_matrix) else matrix
    return (
        type(values) is type(targets) is np.ndarray
        and (matrix.ndim, targets.shape) == (2, matrix.shape[:1])
        and values.dtype in (np.float64, np.float32)
        and targets.dtype.kind in "bif"
        and 0 < values.size <= SMALL
        and bool(np.isfinite(values).all() and np.isfinite(targets).all())
    )


def _check_indices(matrix: Any) -> None:
    """Refuse indices that compiled code would read out of bounds with. SciPy accepts any."""
    lines, width = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    starts = matrix.indptr
    sound = len(starts) == lines + 1 and starts[0] == 0 and (starts[:-1] <= starts[1:]).all()
    if not (sound and starts[-1] <= len(matrix.indices) == len(matrix.data)):
        raise InputError("X.indptr must rise from 0 to the number of entries")
    indices = matrix.indices[: starts[-1]]
    if len(indices) and indices.view(f"u{indices.itemsize}").max() >= width:
        raise InputError(f"X.indices must be from 0 to {width - 1}")


def checked_weights(sample_weight: Any, examples: int) -> Floats:
    if sample_weight is None:
        return np.ones(examples)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(examples, sample_weight)
    weights: Floats = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (examples,):
        raise InputError(f"sample_weight must have shape ({examples},), not {weights.shape}")
    if weights.min() < 0:
        raise InputError("sample and class weights must not be negative")
    if not 0 < weights.sum() < math.inf:
        raise InputError("sample weights must have a finite sum, and must not all be zero")
    return weights


def check_size(shape: tuple[int, int], outputs: int) -> None:
    for count, name in zip(shape, ("examples", "features"), strict=True):
        if count * outputs > MAX_ENTRIES:
            raise InputError(
                f"{count:,} {name} times {outputs:,} outputs is over the limit of {MAX_ENTRIES:,}"
            )
