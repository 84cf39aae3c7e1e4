"""Type names used throughout the package."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
#: Rows of features: a float64 NumPy array or a SciPy CSR matrix. SciPy ships no types.
Matrix: TypeAlias = Any
Precision: TypeAlias = type[np.float32] | type[np.float64]
#: What a checkpoint holds: named arrays and numbers.
State: TypeAlias = dict[str, Any]
#: Runs a function on each tuple of arguments, and gives the results in order.
Stream = Callable[[Callable[..., Any], Iterable[tuple]], Iterator[Any]]
