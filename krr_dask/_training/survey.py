"""The first pass over the rows: refuse bad values, and gather moments, a profile and a fingerprint."""

import functools
import hashlib
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._data.checks import require_finite, require_variances
from krr_dask._data.rows import Block, Rows, dense
from krr_dask._data.scaler import Scaler
from krr_dask._data.shuffle import drawn
from krr_dask._data.stored_matrix import StoredMatrix, read_piece
from krr_dask._formats.identity import hash_rows
from krr_dask._model import profile as profiling
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._types import Array, Matrix, State
from krr_dask.errors import InputError
from krr_dask.losses import Loss


@dataclass(frozen=True)
class Survey:
    """What one pass finds of the rows. Means and deviations are weighted."""

    weight: float
    #: Rows with a weight above zero.
    active: int
    y_mean: Array
    y_deviation: Array
    x_mean: Array
    x_deviation: Array
    class_totals: Array
    fingerprint: int
    #: A sample of the features, and their least and greatest values, from which a profile is made. Very wide rows
    #: have none, nor have an earlier release's checkpoints.
    outline: tuple[Array, Array, Array] | None = None

    def scaler(self, sparse_input: bool, unscaled: Array | None) -> Scaler:
        """Return the standardising scaler. It skips constant and ``unscaled`` columns, and centres no sparse input."""
        alone = self.x_deviation <= 1e-14 * np.abs(self.x_mean)
        if unscaled is not None:
            alone |= unscaled
        return Scaler(np.where(alone | sparse_input, 0, self.x_mean), np.where(alone, 1, self.x_deviation))


def _moments(values: Matrix, w: Array) -> tuple[Array, Array]:
    """Return the weighted mean and sum of squared deviations. A constant column gives exactly its value and zero."""
    weight = w.sum()
    if weight == 0:
        return np.zeros(values.shape[1]), np.zeros(values.shape[1])
    if sparse.issparse(values):
        mean, entries = values.T @ w / weight, values.tocoo()
        present = np.bincount(entries.col, w[entries.row], values.shape[1])
        squares = np.bincount(entries.col, w[entries.row] * (entries.data - mean[entries.col]) ** 2, values.shape[1])
        return mean, squares + np.where(weight - present > 1e-12 * weight, weight - present, 0) * mean**2
    first = values[np.argmax(w > 0)]
    centred = values - first
    shift = w @ centred / weight
    centred -= shift
    return first + shift, w @ np.square(centred, out=centred)


def _merge(a: State, b: State) -> State:
    """Combine two surveys, with the moments by the pairwise update of Chan, Golub and LeVeque."""
    weight = a["weight"] + b["weight"]
    share = b["weight"] / weight if weight else 0.0
    merged = {name: a[name] + b[name] for name in ("weight", "active", "class_totals")}
    for name in "xy":
        step = b[f"{name}_mean"] - a[f"{name}_mean"]
        merged[f"{name}_mean"] = a[f"{name}_mean"] + step * share
        merged[f"{name}_squares"] = a[f"{name}_squares"] + b[f"{name}_squares"] + step**2 * a["weight"] * share
    if "sample" in a and "sample" in b:
        merged["sample"] = np.vstack([a["sample"], b["sample"]])
        merged["lows"] = np.minimum(a["lows"], b["lows"])
        merged["highs"] = np.maximum(a["highs"], b["highs"])
    return merged | {"fingerprint": a["fingerprint"] ^ b["fingerprint"]}


def _extremes_and_sample(block: Block, share: float) -> State:
    """Return each feature's extremes over the rows with weight, and about this share of those rows."""
    is_drawn = drawn(block.index, share, 16)
    sample = dense(block.X[is_drawn & (block.w > 0)])
    X = block.relevant().X
    if X.shape[0] == 0:
        return {"sample": sample, "lows": np.full(X.shape[1], np.inf), "highs": np.full(X.shape[1], -np.inf)}
    return {"sample": sample, "lows": dense(X.min(axis=0)).ravel(), "highs": dense(X.max(axis=0)).ravel()}


def _survey_block(block: Block, loss: Loss, classes: int, scaled: bool, hashed: bool, sampled: float) -> State:
    for name, values in (("X", block.X), ("y", block.y), ("sample_weight", block.w)):
        require_finite(name, values, block.start)
    if block.w.min() < 0:
        row = int(block.w.argmin())
        raise InputError(
            f"sample_weight is negative ({block.w[row]:g}) at row {block.start + row}. Weights must be zero or more."
        )
    if block.noise is not None:
        require_variances(block.noise, block.start)
    if not classes:
        loss.check_targets(block.y)
    hasher = hashlib.sha256(str(block.start).encode())
    if hashed:
        for values in (block.X, block.y, block.w, block.noise):
            if values is not None:
                hash_rows(hasher, values)
    state: State = {"weight": block.w.sum(), "active": np.count_nonzero(block.w)}
    state["fingerprint"] = int(hasher.hexdigest()[:15], 16)
    state["class_totals"] = np.bincount(block.y[:, 0].astype(np.intp), block.w, classes) if classes else np.zeros(0)
    state["x_mean"], state["x_squares"] = _moments(block.X if scaled else np.empty((len(block), 0)), block.w)
    state["y_mean"], state["y_squares"] = _moments(block.y, block.w)
    return state | _extremes_and_sample(block, sampled) if sampled else state


def _survey_blocks(blocks: Iterable[Block], *arguments: Any) -> State:
    return functools.reduce(_merge, (_survey_block(block, *arguments) for block in blocks))


def survey(
    context: Context, rows: Rows, loss: Loss, classes: int, scaled: bool, hashed: bool = False, name: str = "survey"
) -> Survey:
    """Check the rows and return their survey.

    If ``classes`` is not zero, y holds positions among so many classes. The features' moments are taken only if
    ``scaled``, and the fingerprint covers the values only if ``hashed``.
    """
    has_profile = rows.features <= profiling.MOST_FEATURES
    sampled = profiling.sample_size(rows.features) / max(rows.count, 1) if has_profile else 0.0
    with context.progress.stage("reading"):
        total = reduce_blocks(
            context,
            rows,
            _survey_blocks,
            loss,
            classes,
            scaled,
            hashed,
            sampled,
            row_seconds=costs.SURVEY_BYTE * rows.row_bytes,
            merge=_merge,
            checkpoint=name,
        )
    weight = float(total["weight"])
    if weight == 0:
        raise InputError(
            "Every sample weight is zero, so there is nothing to fit. Give at least one row a positive weight."
        )
    return Survey(
        weight,
        int(total["active"]),
        total["y_mean"],
        np.sqrt(total["y_squares"] / weight),
        total["x_mean"],
        np.sqrt(total["x_squares"] / weight),
        total["class_totals"],
        total["fingerprint"],
        (total["sample"], total["lows"], total["highs"]) if len(total.get("sample", ())) else None,
    )


def _survey_piece(piece: Any, rows: slice, columns: slice, hashed: bool) -> int:
    values = read_piece(piece)
    require_finite("X", values, rows.start, columns.start)
    hasher = hashlib.sha256(f"{rows} {columns}".encode())
    if hashed:
        hash_rows(hasher, values)
    return int(hasher.hexdigest()[:15], 16)


def survey_matrix(context: Context, matrix: StoredMatrix, hashed: bool) -> int:
    """Check a stored matrix, and return its fingerprint, which covers the values only if ``hashed``."""
    with context.progress.stage("reading"):
        return context.runner.reduce(_survey_piece, ((*placed, hashed) for placed in matrix.placed()), operator.xor)
