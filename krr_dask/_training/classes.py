"""Classes as targets of -1 and +1, each class against the rest."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._training.survey import Survey
from krr_dask._types import Array
from krr_dask.errors import InputError


def output_count(classes: Array) -> int:
    """Return the number of targets: one for two classes, and otherwise one for each."""
    return 1 if len(classes) == 2 else len(classes)


def _signed(block: Block, factors: Array) -> Block:
    codes = block.y[:, 0].astype(np.intp)
    positives = np.array([1]) if len(factors) == 2 else np.arange(len(factors))
    return block.replace(y=np.where(codes[:, None] == positives, 1.0, -1.0), w=block.w * factors[codes])


def _class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    """Return what ``class_weight`` multiplies each class's weights by, given their ``totals``."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, out=np.zeros(len(classes)), where=totals > 0)
    known = {label: position for position, label in enumerate(classes.tolist())}
    known |= {str(label): position for label, position in known.items()}
    factors = np.ones(len(classes))
    for label, factor in class_weight.items():
        position = known.get(label, known.get(str(label)))
        if position is None or not (isinstance(factor, int | float | np.number) and 0 <= factor < np.inf):
            raise InputError(
                f"class_weight has {label!r}: {factor!r}. Give weights of zero or more to the classes "
                f"{classes.tolist()}."
            )
        factors[position] = factor
    return factors


def as_signs(rows: Rows, facts: Survey, classes: Array, class_weight: Any, are_added: bool) -> tuple[Rows, Survey]:
    """Return the rows and their survey with signs as targets, from rows whose y is a position in ``classes``.

    Rows that ``are_added`` to a model may all be of one class.
    """
    factors = _class_factors(class_weight, classes, facts.class_totals)
    ones = np.ones(output_count(classes))
    if np.count_nonzero(factors * facts.class_totals) < 2 and not are_added:
        raise InputError("A classifier needs at least two classes with weight, but y has only one class.")
    facts = dataclasses.replace(facts, weight=float(factors @ facts.class_totals), y_mean=0 * ones, y_deviation=ones)
    return rows.map(partial(_signed, factors=factors), targets=len(ones)), facts
