"""The words for a model's standing against its baselines. A tie with the linear one is a fact, and no warning."""

from krr_dask._jobs.report.summary import Comparison

_ADVICE = {
    "constant": "The features may say little about the target, or the kernel and the penalty may not suit them.",
    "linear": "Use kernel: linear, or if the kernel and the penalty are fixed, tune them.",
}


def _kind(name: str) -> str:
    """Drop any remark, such as that a baseline did not converge."""
    return name.partition(",")[0]


def _figures(comparison: Comparison) -> str:
    model, baseline = ("nan" if value is None else f"{value:.4g}" for value in (comparison.model, comparison.baseline))
    return f"{comparison.score} {model}, against the baseline's {baseline}"


def shortfall_warning(comparisons: dict[str, Comparison], rows: str) -> str | None:
    """Return a warning if the model does not beat the constant, or loses to the linear model, on these ``rows``."""
    for name, comparison in comparisons.items():
        kind = _kind(name)
        figures = _figures(comparison)
        if comparison.verdict == "worse":
            return f"On {rows} the model is worse than a {kind} model: {figures}. {_ADVICE[kind]}"
        if comparison.verdict == "tie" and kind == "constant":
            return f"On {rows} the model is no better than a constant, beyond chance: {figures}. {_ADVICE[kind]}"
    return None


def tie_remark(comparisons: dict[str, Comparison]) -> str | None:
    """Return a remark if the model beats the constant and ties with the linear model."""
    verdicts = {_kind(name): comparison for name, comparison in comparisons.items()}
    if "linear" in verdicts and (verdicts["constant"].verdict, verdicts["linear"].verdict) == ("better", "tie"):
        return (
            f"The model ties with the linear one, as far as these test rows can tell: {_figures(verdicts['linear'])}."
        )
    return None
