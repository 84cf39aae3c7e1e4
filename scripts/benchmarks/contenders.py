"""One fit on one data set, by the product or by a peer."""

import contextlib

import datasets
import numpy as np
from harness import rmse, timed

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def load(data):
    """``data`` is the arguments of ``datasets.split``, or ("fashion", rows), or ("fashion-one", rows) for one class."""
    if not data[0].startswith("fashion"):
        return datasets.split(*data)
    X, y, X_test, y_test = datasets.fashion(data[1])
    return (
        (X, y, X_test, y_test)
        if data[0] == "fashion"
        else (X, 1.0 * (y == 0), X_test[:1000], 1.0 * (y_test[:1000] == 0))
    )


@contextlib.contextmanager
def workers(count):
    """Worker processes of one thread each, started and warm before the clock does; none means threads."""
    if not count:
        yield
        return
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)
        yield


def warm_up():
    import krr_dask

    X = np.random.default_rng(0).normal(size=(400, 4))
    for settings in ({"solver": "cg"}, {"solver": "nystrom", "route": "cg", "n_components": 20}):
        krr_dask.KernelRidge(kernel="rbf", **settings).fit(X, X[:, 0]).predict(X)


def scored(model, X, y):
    seconds, predicted = timed(lambda: model.predict(X))
    score = {"accuracy": float(np.mean(predicted == y))} if hasattr(model, "classes_") else {"rmse": rmse(predicted, y)}
    return score | {"predict_seconds": seconds}


def fitted(model, data, dtype="float64", repeats=1):
    """The figures of a peer's estimator."""
    X, y, X_test, y_test = load(data)
    X, y = X.astype(dtype), y.astype(dtype) if y.dtype.kind == "f" else y
    return {"seconds": timed(lambda: model.fit(X, y), repeats)[0]} | scored(model, X_test.astype(dtype), y_test)


def ours(data, estimator="KernelRidge", processes=0, repeats=1, **settings):
    import krr_dask

    X, y, X_test, y_test = load(data)
    warm_up()
    model = getattr(krr_dask, estimator)(**{"kernel": "rbf", "random_state": 0} | settings)
    with workers(processes):
        seconds, _ = timed(lambda: model.fit(X, y), repeats)
    facts = model._model.facts
    figures = {
        "seconds": seconds,
        "solver": model.solver_,
        "how": facts.tiles or facts.route,
        "iterations": model.n_iter_,
    }
    figures |= {"converged": model.converged_, "alpha": facts.alpha[0], "rank": facts.preconditioner_rank}
    return figures | scored(model, X_test, y_test)
