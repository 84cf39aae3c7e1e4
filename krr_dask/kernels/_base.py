"""Kernels as users write them, and kernels made from other kernels."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.checks import nearest
from krr_dask._data.rows import as_float
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._algebra import Added, Multiple, Multiplied, OnColumns
from krr_dask.kernels._bound import Blockwise, BoundKernel, Space, Traits, standardized


class Kernel(ABC):
    """A kernel on two blocks of rows. Implement ``__call__``; the rest has defaults.

    To be saved with a model, a subclass must be importable and keep each constructor argument in an
    attribute of the same name. A frozen dataclass does that.
    """

    @abstractmethod
    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        """Return the ``(len(X), len(Z))`` matrix of k(x, z). Blocks are float64 arrays, or CSR for sparse input."""

    def diagonal(self, X: Matrix) -> Array:
        """Return k(x, x) for each row."""
        return Blockwise(Traits(0), self, self).diagonal(X)

    @property
    def positive_definite(self) -> bool:
        """Whether every kernel matrix is positive semi-definite. If not, only the dense solver applies."""
        return True

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, Kernel):
            return Product(self, other)
        return Scaled(self, float(other)) if isinstance(other, Real) else NotImplemented

    __rmul__ = __mul__

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, and with ``deep`` those of inner kernels, as ``left__length_scale``."""
        found = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters if hasattr(self, name)}
        for name, value in list(found.items()):
            if deep and isinstance(value, Kernel):
                found |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return found

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters in place, as scikit-learn does. Fitted models keep their own copy of the kernel."""
        values = self.get_params(deep=False)
        for key in sorted(parameters, key=lambda key: key.count("__")):
            name, _, inner = key.partition("__")
            if name not in values or (inner and not isinstance(values[name], Kernel)):
                raise InputError(f"{self!r} has no parameter {key!r}. {nearest(key, self.get_params())}")
            # A copy, since one kernel may stand in several places.
            values[name] = copy.copy(values[name]).set_params(**{inner: parameters[key]}) if inner else parameters[key]
        vars(self).update(vars(type(self)(**values)))
        return self

    def __sklearn_clone__(self) -> Self:
        return copy.deepcopy(self)

    def _bound(self, space: Space) -> BoundKernel:
        traits = Traits(costs.BLOCK_ENTRY + costs.FEATURE * space.stored_width, self.positive_definite)
        return standardized(Blockwise(traits, self, self, self.diagonal), space)


@dataclass(frozen=True, repr=False)
class Builtin(Kernel):
    """A kernel of this package. It supplies ``_form``, from which its values and its fast paths all follow."""

    #: The features that the kernel sees, by name or position; None for all.
    columns: Sequence[str | int] | None = field(default=None, kw_only=True, repr=False)
    #: Parameters added since format 1, which a description leaves out while they have these values.
    _LATER: ClassVar[dict[str, Any]] = {"columns": None}

    @property
    def _selection(self) -> Sequence[str | int] | None:
        """The ``columns``, or None if a user's subclass declares a field of that name for another use."""
        declares = (kind for kind in type(self).__mro__ if "columns" in inspect.get_annotations(kind))
        return self.columns if next(declares) is Builtin else None

    def __post_init__(self) -> None:
        if self._selection is not None:
            object.__setattr__(self, "columns", checked_columns(self.columns))

    def __repr__(self) -> str:
        shown = [parameter.name for parameter in fields(self) if parameter.repr]
        if self._selection is not None:
            shown.append("columns")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @abstractmethod
    def _form(self, space: Space) -> BoundKernel:
        """Return the kernel bound to all the features of this space."""

    def _on_columns(self, space: Space) -> BoundKernel:
        if self._selection is None:
            return self._form(space)
        columns = positions(self._selection, space.features)
        return OnColumns(self._form(space.subset(columns)), columns, space.features)

    def _is_overridden(self) -> bool:
        return type(self).__call__ is not Builtin.__call__

    def _bound(self, space: Space) -> BoundKernel:
        if self._is_overridden():
            return super()._bound(space)
        bound = self._on_columns(space)
        bound.traits = replace(bound.traits, positive_definite=self.positive_definite)
        return bound

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        if X.shape[1] != Z.shape[1]:
            raise InputError(f"The two blocks have {X.shape[1]} and {Z.shape[1]} features; they must have the same.")
        return self._on_columns(Space(X.shape[1])).tile(as_float(X), as_float(Z)).matrix()

    def diagonal(self, X: Matrix) -> Array:
        return super().diagonal(X) if self._is_overridden() else self._on_columns(Space(X.shape[1])).diagonal(X)


def checked_columns(given: Any) -> tuple[str | int, ...]:
    """Return ``columns`` as a tuple, or raise ``InputError`` unless they are distinct names or positions."""
    columns = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    usable = all(isinstance(column, str | Integral) and not isinstance(column, bool) for column in columns)
    if isinstance(given, set | frozenset) or not (columns and usable and len(set(columns)) == len(columns)):
        raise InputError(f"columns must list distinct names or positions of features; got {given!r}.")
    return tuple(str(column) if isinstance(column, str) else int(column) for column in columns)


def positions(columns: Sequence[str | int], features: int, subject: str = "kernel") -> Array:
    """Return the columns as positions from zero. ``subject`` is what an error says they belong to."""
    for column in columns:
        if isinstance(column, str):
            raise InputError(
                f"The {subject} names the column {column!r}, but X has no column names. Pass a data frame, or give "
                "positions."
            )
        if not -features <= column < features:
            raise InputError(f"The {subject} asks for column {column}, but it is given {features}, counted from 0.")
    found = np.array(columns, np.intp) % features
    if len(np.unique(found)) < len(found):
        raise InputError(f"The {subject}'s columns {list(columns)} hold one feature twice. Give each once.")
    return found


@dataclass(frozen=True, repr=False)
class _Pair(Builtin):
    left: Kernel
    right: Kernel

    @property
    def positive_definite(self) -> bool:
        return self.left.positive_definite and self.right.positive_definite


class Sum(_Pair):
    """``left(x, z) + right(x, z)``; also written ``left + right``."""

    def _form(self, space: Space) -> BoundKernel:
        return Added(self.left._bound(space), self.right._bound(space))


def summands(kernel: Kernel) -> list[Kernel]:
    """Return the terms of a sum, however it is bracketed."""
    if type(kernel) is Sum and kernel.columns is None:
        return summands(kernel.left) + summands(kernel.right)
    return [kernel]


class Product(_Pair):
    """``left(x, z) * right(x, z)``; also written ``left * right``."""

    def _form(self, space: Space) -> BoundKernel:
        return Multiplied(self.left._bound(space), self.right._bound(space))


@dataclass(frozen=True, repr=False)
class Scaled(Builtin):
    """``factor * kernel(x, z)``; also written ``factor * kernel``. With ``columns``, it restricts any kernel."""

    kernel: Kernel
    factor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernel, Kernel):
            raise InputError(f"Scaled takes a krr_dask.kernels.Kernel; got {self.kernel!r}. Wrap it in a subclass.")
        if not 0 < self.factor < np.inf:
            raise InputError(f"A kernel can only be multiplied by a positive number, not by {self.factor}.")

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite

    def _form(self, space: Space) -> BoundKernel:
        return Multiple(self.kernel._bound(space), self.factor)
