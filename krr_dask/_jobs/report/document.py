"""The parts of a self-contained page with no scripts. Every piece of text goes through ``escape``."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from krr_dask._jobs.report.charts import figure, number_text

_STYLE = files(__package__).joinpath("report.css").read_text()
_NAMES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "auc": "AUC", "mse": "mean squared error"}


def name_text(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(value_text, value[:12])) + (", ..." if len(value) > 12 else "")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return number_text(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


def facts(title: str, rows: dict[str, Any]) -> str:
    """Return a table of names and values, without the values that are None."""
    known = ((name, value_text(value)) for name, value in rows.items() if value is not None)
    lines = (f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in known)
    return figure(title, f"<table>{''.join(lines)}</table>")


def table(title: str, head: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in head)]
    lines += ["".join(f"<td>{escape(value_text(cell))}</td>" for cell in row) for row in rows]
    return figure(title, f'<table class="matrix">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>')


def score_cards(scores: dict[str, float], level: float | None) -> str:
    """Return each score as a card. Without the ``level`` of intervals, a coverage is that of a quantile."""
    cards = {name_text(name): value for name, value in scores.items()}
    if "coverage" in cards:
        wanted = "the quantile" if level is None else f"{100 * level:g}% intervals"
        cards[f"coverage of {wanted}"] = cards.pop("coverage")
    shown = "".join(f"<div><b>{value_text(value)}</b>{escape(name)}</div>" for name, value in cards.items())
    return f'<div class="cards">{shown}</div>'


def _folded(texts: list[str]) -> str:
    if len(texts) == 1:
        return f'<p class="warning">{texts[0]}</p>'
    rest = "".join(f"<p>{text}</p>" for text in texts[1:])
    return (
        f'<details class="warning"><summary>{texts[0]} And {len(texts) - 1:,} more like it.</summary>{rest}</details>'
    )


def notes(messages: Sequence[str]) -> str:
    """Return warnings as HTML. Those that differ only in names and numbers fold up under the first."""
    kinds: dict[str, list[str]] = {}
    for message in messages:
        kinds.setdefault(re.sub(r"""'[^']*'|"[^"]*"|\d[\d,.]*""", "", message), []).append(escape(message))
    return "".join(map(_folded, kinds.values()))


def document(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )
