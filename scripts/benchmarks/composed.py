"""What composing kernels costs."""

from contenders import load, warm_up
from harness import case, timed


def fits():
    from krr_dask import KernelRidge
    from krr_dask.kernels import RBF

    X, y, _, _ = load(("kin40k", 16_000))
    warm_up()
    # Each is the same problem, or nearly, so that the steps are alike.
    models = {
        "plain": KernelRidge(0.01, kernel=RBF(1.8)),
        "scaled": KernelRidge(0.02, kernel=2 * RBF(1.8)),
        "sum": KernelRidge(0.02, kernel=RBF(1.75) + RBF(1.85)),
        "product": KernelRidge(0.01, kernel=RBF(1.8, columns=range(4)) * RBF(1.8, columns=range(4, 8))),
    }
    runs = [{name: timed(lambda own=own: own.fit(X, y))[0] for name, own in models.items()} for _ in range(3)]
    return {name: min(run[name] for run in runs) for name in models}


@case
def composed(report):
    """Exact fits of 16,000 rows with a multiple, a sum and a product of RBF, beside RBF alone."""
    seconds = report.run("krr_dask", fits)
    for name, most in (("scaled", 1.2), ("sum", 2.2), ("product", 2.2)):
        report.target(f"time of the {name} kernel over RBF's", seconds[name] / seconds["plain"], most=most)
