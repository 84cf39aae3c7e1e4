"""Kernels: values that do mathematics on two blocks of rows.

Subclass :class:`Kernel` for your own, and combine kernels with ``+`` and ``*``. Each kernel here takes
``columns=``, the names or positions of the features that it sees.
"""

from krr_dask.kernels._base import Kernel, Product, Scaled, Sum
from krr_dask.kernels._distance import RBF, Laplacian, Matern
from krr_dask.kernels._nugget import Nugget
from krr_dask.kernels._periodic import Periodic
from krr_dask.kernels._rotated import Rotated
from krr_dask.kernels._similarity import (
    AdditiveChi2,
    Chi2,
    Cosine,
    FeatureMap,
    Linear,
    Polynomial,
    Sigmoid,
    Tanimoto,
)
from krr_dask.kernels._warped import Warped

__all__ = [
    "RBF",
    "AdditiveChi2",
    "Chi2",
    "Cosine",
    "FeatureMap",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Nugget",
    "Periodic",
    "Polynomial",
    "Product",
    "Rotated",
    "Scaled",
    "Sigmoid",
    "Sum",
    "Tanimoto",
    "Warped",
]
