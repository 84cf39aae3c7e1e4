"""The errors and warnings that krr_dask raises on purpose."""

__all__ = [
    "ApproximationWarning",
    "BudgetError",
    "ClusterError",
    "DataWarning",
    "InputError",
    "KrrDaskError",
    "SettingWarning",
    "StorageError",
    "TuningWarning",
]


class KrrDaskError(Exception):
    """Base of every error whose message names a cause and a fix."""


class InputError(KrrDaskError, ValueError):
    """Data, settings or a job file cannot be used as given."""


class BudgetError(InputError):
    """The work does not fit in the memory or the disk that it was given."""


class StorageError(KrrDaskError):
    """Something that krr_dask stored is missing, damaged or out of reach."""


class ClusterError(KrrDaskError):
    """The Dask cluster cannot do the work."""


class ApproximationWarning(UserWarning):
    """The answer is an approximation that was not asked for."""


class DataWarning(UserWarning):
    """Rows or columns were dropped, filled in or read in a particular way."""


class SettingWarning(UserWarning):
    """A setting has no effect, or does not suit the data."""


class TuningWarning(UserWarning):
    """A tuned value lies at the edge of its grid, or candidates were left out."""
