"""A curve for people: curve.csv, and curve.html with its plots."""

from collections.abc import Iterator
from html import escape

import numpy as np
import pandas as pd

from krr_dask._jobs.curve.record import Curve
from krr_dask._jobs.report.charts import Series, plot
from krr_dask._jobs.report.document import document, name_text, notes, table, value_text


def as_csv(curve: Curve) -> str:
    return pd.DataFrame(curve.columns()).to_csv(index=False, lineterminator="\n")


def _plots(curve: Curve) -> Iterator[str]:
    """Yield a plot of each error against the training rows, with its power law."""
    for key, errors in curve.errors().items():
        name = name_text(key)
        series = [Series(curve.rows, errors, "marked")]
        if law := curve.power_law(errors):
            slope, _, fitted = law
            line = fitted[-1] * (curve.rows / curve.rows[-1]) ** slope
            series.append(Series(curve.rows, line, "guide", f"slope {slope:.2f}, as at the largest sizes"))
        # A logarithmic axis has no place for an error of zero.
        yield plot(f"Test {name}", "training rows", name, series, log_x=True, log_y=not np.any(errors == 0))


def as_page(curve: Curve, name: str) -> str:
    columns = curve.columns()
    scores = table("Scores", columns, zip(*columns.values(), strict=True))
    method = (
        "Each is fitted as a job of its own."
        if curve.separate
        else f"All have the kernel{' and the penalty that were tuned on' if curve.tuned else ' of'} the largest."
    )
    body = [
        f"<p>Each training set holds the smaller ones, and all are scored on the same {curve.n_test:,} test rows. "
        f"{method} {escape(curve.verdict() or '')}</p>",
        notes(curve.notes),
        f'<div class="figures">{"".join(_plots(curve))}{scores}</div>',
    ]
    return document(f"{name}: learning curve of {value_text(curve.targets)}", body)
