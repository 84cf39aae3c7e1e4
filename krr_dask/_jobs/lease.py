"""One run at a time for an output: a second is refused."""

from typing import Self

from krr_dask._runtime.claim import Claim
from krr_dask.errors import InputError


class Lease(Claim):
    """A claim on an output folder, which removes the folder again if it made it and nothing was written."""

    def __enter__(self) -> Self:
        try:
            self._is_new = not self.folder.exists()
            return super().__enter__()
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise InputError(f"Cannot write to {self.folder}: {error}. Choose another output.") from error

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._is_new:  # a refused job leaves nothing behind
            self.folder.remove_if_empty()
