"""Dask's settings are the user's again once the graphs are made."""

import dask

from krr_dask._data.graphs import repeatable_shuffles

METHOD = "dataframe.shuffle.method"


def test_threads_that_overlap_leave_the_shuffle_method_as_it_was():
    with dask.config.set({METHOD: None}):
        first, second = repeatable_shuffles(), repeatable_shuffles()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert dask.config.get(METHOD) == "tasks"
        second.__exit__(None, None, None)
        assert dask.config.get(METHOD) is None
