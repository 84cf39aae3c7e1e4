"""A progress bar in notebooks: plain HTML, which needs no widgets."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from krr_dask._runtime.progress import Progress


@contextmanager
def notebook_bar(progress: Progress, wanted: bool) -> Iterator[None]:
    """Show progress in a notebook, from the first update until the work ends. A quick fit thus shows nothing."""
    ipython = sys.modules.get("IPython")
    if not (wanted and ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield
        return
    handles: list[Any] = []

    def show(text: str, fraction: float | None) -> None:
        value = "" if fraction is None else f' value="{min(max(fraction, 0), 1):.3f}"'
        bundle = {"text/plain": text, "text/html": f"<progress{value}></progress> {escape(text)}"}
        if handles:
            handles[0].update(bundle, raw=True)
        else:
            handles.append(ipython.display.display(bundle, raw=True, display_id=True))

    progress.bar = show
    try:
        yield
    finally:
        for handle in handles:
            handle.update({"text/plain": "", "text/html": ""}, raw=True)
