"""The name by which pickles of release 0.2 know the blocks of a model that grew from lazy rows."""

from krr_dask._data.moved import MovedBlock

_Part = MovedBlock
