"""Bounds on a model's scores, such as ``rmse < 30``, on which a release depends."""

import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.checks import nearest
from krr_dask._jobs.evaluation.record import Checked
from krr_dask._model.model import Model
from krr_dask.errors import InputError

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*(\w+)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE)


def figure_names(model: Model, has_intervals: bool) -> list[str]:
    """Return the figures that can be bounded for this model."""
    if model.classes is not None:
        return ["accuracy", "auc", *(["log_loss"] if model.has_probabilities else []), "n_test", "drift"]
    ones = np.ones((1, 1))
    of_loss = model.settings.loss_traits.test_terms(model.settings.make_loss(), ones, ones)
    return ["rmse", "mae", "r2", *(["coverage"] if has_intervals else []), *of_loss, "n_test", "drift"]


@dataclass(frozen=True)
class Requirement:
    figure: str
    operator: str
    bound: float

    @classmethod
    def parsed(cls, text: str, names: list[str]) -> "Requirement":
        found = _FORM.fullmatch(text)
        if found is None:
            raise InputError(
                f'--require takes a score, one of < <= > >=, and a number, as in "rmse < 30"; got {text!r}.'
            )
        if found[1].lower() not in names:
            raise InputError(f"This model has no score {found[1]!r} to require. {nearest(found[1], names)}")
        return cls(found[1].lower(), found[2], float(found[3]))

    def checked(self, figures: dict[str, Any]) -> Checked:
        """Return the verdict. A figure that these rows do not give, such as the AUC of one class, fails."""
        value = figures.get(self.figure)
        is_met = value is not None and _OPERATORS[self.operator](value, self.bound)
        return Checked(requirement=f"{self.figure} {self.operator} {self.bound:g}", value=value, met=is_met)
