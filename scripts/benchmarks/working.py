"""Working with a model: gradients, added rows, many small fits, and many targets."""

import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from contenders import load, warm_up
from harness import case, has_peer, krr_dask, measured, timed, write_job

QM7 = {"kernel": "laplacian", "length_scale": 4000, "alpha": 1e-8}
KIN = {"kernel": "rbf", "gamma": 0.15, "alpha": 0.01}


def rows_of(name, count):
    if name != "qm7":
        return load((name, count))
    X, y = datasets.table(name)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order[:count]], y[order[:count]], X[order[count:]], y[order[count:]]


def gradient_times(name, rows, **settings):
    from krr_dask import KernelRidge

    X, y, at, _ = rows_of(name, rows)
    model = KernelRidge(tol=1e-2, **settings).fit(X, y)
    return {
        "predict": timed(lambda: model.predict(at), 3)[0],
        "seconds": timed(lambda: model.predict_gradient(at), 3)[0],
    }


@case
def gradients(report):
    """predict_gradient over the time of predict."""
    for label, data, settings in (
        ("rbf", ("kin40k", 12_000), KIN),
        ("matern 1/2", ("kin40k", 12_000), {"kernel": "matern", "nu": 0.5}),
        ("rbf, 26 features", ("pol", 6000), {"kernel": "rbf"}),
        ("laplacian, QM7", ("qm7", 5680), QM7),
        ("random features", ("kin40k", 12_000), KIN | {"solver": "random_features", "n_components": 2000}),
    ):
        own = report.run(f"krr_dask, {label}", gradient_times, name=data[0], rows=data[1], **settings)
        report.target(f"{label}: time over predict's", own["seconds"] / own["predict"], most=4)


def added_times(name, rows, **settings):
    from krr_dask import KernelRidge

    X, y, at, _ = rows_of(name, rows + rows // 100)
    warm_up()
    fresh, whole = timed(lambda: KernelRidge(random_state=0, **settings).fit(X, y), 2)
    if hasattr(whole, "centers_"):
        settings |= {"centers": whole.centers_}
    models = [KernelRidge(random_state=0, **settings).fit(X[:rows], y[:rows]) for _ in range(2)]
    seconds, model = timed(lambda: models.pop().partial_fit(X[rows:], y[rows:]), 2)
    apart = float(np.std(model.predict(at) - whole.predict(at)) / y.std())
    return {
        "seconds": seconds,
        "fresh": fresh,
        "difference": apart,
        "steps": model.n_iter_,
        "fresh_steps": whole.n_iter_,
    }


@case
def added_rows(report):
    """partial_fit of 1% more rows, over the time of a fresh fit of all."""
    for label, data, settings, most in (
        ("dense", ("kin40k", 2900), KIN, 0.2),
        ("dense, QM7", ("qm7", 5680), QM7 | {"solver": "dense"}, 0.2),
        ("Gram route", ("kin40k", 36_000), KIN | {"solver": "nystrom", "route": "gram", "n_components": 2000}, 0.2),
        ("cg", ("kin40k", 20_000), KIN, 0.5),
    ):
        own = report.run(f"krr_dask, {label}", added_times, name=data[0], rows=data[1], **settings)
        report.target(f"{label}: time over a fresh fit's", own["seconds"] / own["fresh"], most=most)


def small_search(who):
    import sklearn.kernel_ridge
    from sklearn.model_selection import GridSearchCV

    from krr_dask import KernelRidge

    X, y, _, _ = load(("kin40k", 800))
    model = (KernelRidge if who == "krr_dask" else sklearn.kernel_ridge.KernelRidge)(kernel="rbf")
    search = GridSearchCV(model, {"alpha": [1e-3, 1e-2, 0.1, 1], "gamma": [0.03, 0.1, 0.3]})
    return {"seconds": timed(lambda: search.fit(X, y), 3)[0], "score": search.best_score_}


@case
def grid_search(report):
    """GridSearchCV of 12 settings by 5 folds on 800 rows."""
    own, peer = (report.run(who, small_search, who=who) for who in ("krr_dask", "scikit-learn"))
    report.target("time over scikit-learn's", own["seconds"] / peer["seconds"], most=1.2)


def voxels(spaces, rows, targets=1000):
    """Each target draws on the feature spaces in its own proportions, with its own noise."""
    random = np.random.default_rng(0)
    parts, shares = (
        [random.normal(size=(rows, width)) for width in spaces],
        random.dirichlet([0.3] * len(spaces), targets),
    )
    signals = (
        X @ random.normal(size=(X.shape[1], targets)) * np.sqrt(own / X.shape[1])
        for X, own in zip(parts, shares.T, strict=True)
    )
    return np.hstack(parts), sum(signals) + random.uniform(0.5, 3, targets) * random.normal(size=(rows, targets))


def linear_fit(who):
    from sklearn.linear_model import RidgeCV

    from krr_dask import KernelRidgeCV

    (X, y), grid = voxels([808], 4000), {"alphas": np.logspace(0, 5, 11), "alpha_per_target": True}
    model = KernelRidgeCV(kernel="linear", fit_intercept=True, **grid) if who == "krr_dask" else RidgeCV(**grid)
    return {"seconds": timed(lambda: model.fit(X[:3200], y[:3200]), 3)[0], "r2": model.score(X[3200:], y[3200:])}


@case
def linear_targets(report):
    """The linear kernel on 3,200 x 808, with one of 11 penalties for each of 1,000 targets."""
    own, peer = (report.run(who, linear_fit, who=who) for who in ("krr_dask", "RidgeCV"))
    report.target("time over RidgeCV's", own["seconds"] / peer["seconds"], most=1.2)


def banded_fit(who):
    from sklearn.metrics import r2_score

    from krr_dask import KernelRidgeCV, kernels

    (X, y), bounds = voxels([100, 400, 1000], 2000), [(0, 100), (100, 500), (500, 1500)]
    if who == "krr_dask":
        a, b, c = (kernels.Linear(columns=range(*own)) for own in bounds)
        model = KernelRidgeCV(kernel=a + b + c, weights_per_target=True)
    else:
        from himalaya.kernel_ridge import ColumnKernelizer, Kernelizer, MultipleKernelRidgeCV
        from sklearn.pipeline import make_pipeline

        X, y = X.astype(np.float32), y.astype(np.float32)
        options = {"n_iter": 20, "alphas": np.logspace(0, 6, 13), "progress_bar": False}
        model = make_pipeline(
            ColumnKernelizer([(str(own), Kernelizer(), slice(*own)) for own in bounds]),
            MultipleKernelRidgeCV("precomputed", solver_params=options, random_state=0),
        )
    seconds = timed(lambda: model.fit(X[:1500], y[:1500]))[0]
    return {"seconds": seconds, "r2": float(r2_score(y[1500:], model.predict(X[1500:])))}


@case
def banded_ridge(report):
    """1,500 rows, three feature spaces and 1,000 targets, beside himalaya's random search of 20 mixes in float32."""
    own = report.run("krr_dask", banded_fit, who="krr_dask")
    if has_peer("himalaya"):
        peer = report.run("himalaya", banded_fit, who="himalaya")
        report.target("test R2 less himalaya's", own["r2"] - peer["r2"], least=0)
        report.target("time over himalaya's", own["seconds"] / peer["seconds"], most=0.5)


@case
def qm7_curve(report):
    """krr-dask curve on QM7, up to 5,680 rows, beside a job of those rows alone."""
    data = {"train": datasets.path("qm7.parquet").absolute(), "target": "y", "test_fraction": 0.2}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(folder, "qm7", data, QM7 | {"standardize": False})
        seconds, peak, _ = measured(krr_dask("curve", job))
        found = pd.read_csv(Path(folder) / "qm7/curve/curve.csv")
        report.add(
            "krr_dask, curve", seconds=seconds, peak_gb=peak, rows=found.rows.tolist(), mae=found.mae.round(2).tolist()
        )
        report.job("krr_dask, one job", job)
    report.target("MAE in kcal/mol", float(found.mae.iloc[-1]), 3.2, 3.7)
