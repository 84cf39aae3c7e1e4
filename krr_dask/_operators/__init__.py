"""Ways to multiply by the kernel matrix, over one store of rows."""

from krr_dask._operators.base import Operator
from krr_dask._operators.direct import Direct
from krr_dask._operators.given import Given
from krr_dask._operators.stored import Stored, StoredForSteps
from krr_dask._operators.tree import Tree

#: Every operator. The planner takes the cheapest that the settings allow; a tie goes to the first.
OPERATORS: tuple[type[Operator], ...] = (Given, Direct, Stored, StoredForSteps, Tree)
