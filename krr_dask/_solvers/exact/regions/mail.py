"""Rows of numbers that the regions send to each other through the driver."""

from dataclasses import dataclass

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._types import Array


@dataclass(frozen=True)
class Mail(Record):
    """What one region sends, in the order of the recipients; or what it receives, in the order of the senders."""

    rows: Array = stored("rows")
    #: Where each region's rows begin, and then the number of rows.
    offsets: Array = stored("offsets")


def delivered(sent: list[Mail]) -> list[Mail]:
    """Return what each region receives. Replies, row for row, are delivered back in the order that was first sent."""
    offsets = np.array([mail.offsets for mail in sent])
    received = []
    for starts, stops in zip(offsets.T[:-1], offsets.T[1:], strict=True):
        parcels = [sent[sender].rows[starts[sender] : stops[sender]] for sender in np.flatnonzero(stops > starts)]
        received.append(Mail(np.concatenate([sent[0].rows[:0], *parcels]), np.append(0, np.cumsum(stops - starts))))
    return received
