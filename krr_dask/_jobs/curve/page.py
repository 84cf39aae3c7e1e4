"""A curve for people: curve.csv, and curve.html with its plots."""

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from krr_dask._jobs.curve.record import Curve
from krr_dask._jobs.report.charts import Series, figure, number_text, plot

_STYLE = files("krr_dask._jobs.report").joinpath("report.css").read_text()


def cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else number_text(value)


def as_csv(curve: Curve) -> str:
    return pd.DataFrame(curve.columns()).to_csv(index=False, lineterminator="\n")


def _plots(curve: Curve) -> Iterator[str]:
    for key, errors in curve.errors().items():
        name, series = (
            key.upper() if key in ("rmse", "mae") else key.replace("_", " "),
            [Series(curve.rows, errors, "marked")],
        )
        if law := curve.power_law(errors):
            line = law[2][-1] * (curve.rows / curve.rows[-1]) ** law[0]
            series.append(Series(curve.rows, line, "guide", f"slope {law[0]:.2f}, as at the largest sizes"))
        # A logarithmic axis has no place for an error of zero.
        yield plot(f"Test {name}", "training rows", name, series, log_x=True, log_y=not np.any(errors == 0))


def _table(curve: Curve) -> str:
    columns = curve.columns()
    head = "".join(f"<th>{escape(name)}</th>" for name in columns)
    rows = (
        "".join(f"<td>{escape(cell_text(cell))}</td>" for cell in row) for row in zip(*columns.values(), strict=True)
    )
    return figure(
        "Scores", f'<table class="matrix"><tr>{head}</tr>{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
    )


def as_page(curve: Curve, name: str) -> str:
    title = escape(f"{name}: learning curve of {', '.join(curve.targets[:12])}{', ...' * (len(curve.targets) > 12)}")
    method = (
        "Each is fitted as a job of its own."
        if curve.separate
        else f"All have the kernel{' and the penalty that were tuned on' if curve.tuned else ' of'} the largest."
    )
    body = [
        f"<h1>{title}</h1>",
        f"<p>Each training set holds the smaller ones, and all are scored on the same {curve.n_test:,} test rows. "
        f"{method} {escape(curve.verdict() or '')}</p>",
        *(f'<p class="warning">{escape(message)}</p>' for message in curve.notes),
        f'<div class="figures">{"".join(_plots(curve))}{_table(curve)}</div>',
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )
