"""The learned kernel on large tables, with no hints, beside boosted trees and xRFM.

Rows are shuffled; the first train and the last 20,000 test. Every contender has one core, and its seconds are CPU time.
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from harness import case, has_peer, rmse
from tables import CLASSES, contender, mean, shuffled

#: The training rows of each table.
LARGE = {"covtype": 371_847, "flights3m": 1_000_000, "household": 2_029_258, "fremtpl2": 658_013, "fars": 80_968}
COUNTS = {"fremtpl2"}
TEST_ROWS = 20_000
OURS, STRONG = "krr_dask", "strong LightGBM"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "DASK_NUM_WORKERS"), "1")
XRFM_LEAF_ROWS = 2500


def _stopping_rows(count):
    """Return how many of the training rows a peer holds out to stop by."""
    return min(count // 10, 20_000)


def _ours(name, X, y, X_test, **settings):
    model, X, X_test = contender("standard", name in CLASSES, X, X_test)
    model.set_params(**settings | ({"loss": "poisson"} if name in COUNTS else {}))
    return model, lambda: model.fit(X, y), X_test


def _lightgbm(name, X, y, X_test, is_strong):
    import lightgbm

    model, X, X_test = contender("LightGBM", name in CLASSES, X, X_test)
    model.set_params(n_jobs=1, **({"objective": "poisson"} if name in COUNTS else {}))
    if not is_strong:
        return model, lambda: model.fit(X, y), X_test
    model.set_params(n_estimators=1000, num_leaves=255, learning_rate=0.1, reg_lambda=1, min_child_weight=0.1)
    cut = len(X) - _stopping_rows(len(X))
    stopping = {"eval_set": [(X[cut:], y[cut:])], "callbacks": [lightgbm.early_stopping(30, verbose=False)]}
    return model, lambda: model.fit(X[:cut], y[:cut], **stopping), X_test


def _catboost(name, X, y, X_test):
    """Its defaults with early stopping, and with one-hot text: its target statistics take ten times as long."""
    model, X, X_test = contender("CatBoost", name in CLASSES, X, X_test)
    model.set_params(thread_count=1, one_hot_max_size=255, **({"loss_function": "Poisson"} if name in COUNTS else {}))
    cut = len(X) - _stopping_rows(len(X))
    return model, lambda: model.fit(X[:cut], y[:cut], eval_set=(X[cut:], y[cut:]), early_stopping_rounds=30), X_test


class _XRFM:
    """xRFM on standardised numbers and one-hot text, with leaves that a CPU can afford."""

    def __init__(self, X, X_test, classifies):
        both = pd.concat([X, X_test])
        numbers = both.select_dtypes("number")
        scaled = (numbers - numbers[: len(X)].mean()) / numbers[: len(X)].std().replace(0, 1)
        levels = [pd.get_dummies(both[name]) for name in both if name not in numbers]
        self.X, self.X_test = np.split(pd.concat([scaled, *levels], axis=1).to_numpy(np.float32), [len(X)])
        self._classifies = classifies

    def fit(self, y):
        from xrfm import xRFM

        if self._classifies:
            self.classes_, targets = np.unique(y, return_inverse=True)
        else:
            self._mean, self._deviation = y.mean(), y.std()
            targets = ((y - self._mean) / self._deviation).astype(np.float32)[:, None]
        cut = len(y) - _stopping_rows(len(y))
        self._model = xRFM(max_leaf_size=XRFM_LEAF_ROWS, device="cpu", n_threads=1, random_state=0, verbose=False)
        # Each split fits a model of its own, by default on 50,000 rows, which would take a CPU days.
        self._model._get_agop_on_subset = partial(self._model._get_agop_on_subset, subset_size=XRFM_LEAF_ROWS)
        self._model.fit(self.X[:cut], targets[:cut], self.X[cut:], targets[cut:])

    def predict(self, X):
        return self._mean + self._deviation * self._model.predict(X).ravel()

    def predict_proba(self, X):
        return self._model.predict_proba(X)


def _prepared(who, name, X, y, X_test, settings):
    """Return the model, the function that fits it, and the test rows as it wants them."""
    if who == OURS:
        return _ours(name, X, y, X_test, **settings)
    if who == "CatBoost":
        return _catboost(name, X, y, X_test)
    if who == "xRFM":
        model = _XRFM(X, X_test, name in CLASSES)
        return model, lambda: model.fit(y), model.X_test
    return _lightgbm(name, X, y, X_test, is_strong=who == STRONG)


def scores(name, model, X, y):
    """The error is the share of mistakes, or the RMSE."""
    from sklearn.metrics import log_loss, mean_poisson_deviance

    if name in CLASSES:
        p = model.predict_proba(X).astype(float)
        p /= p.sum(axis=1, keepdims=True)
        mistakes = float(np.mean(model.classes_[p.argmax(axis=1)] != y))
        return {"error": mistakes, "log_loss": log_loss(y, p, labels=model.classes_)}
    predicted = model.predict(X)
    deviance = {"deviance": mean_poisson_deviance(y, np.maximum(predicted, 1e-3))} if name in COUNTS else {}
    return {"error": rmse(predicted, y), **deviance}


def on_one_core(who, name, rows=None, **settings):
    warnings.simplefilter("ignore")
    X, y = shuffled(name)
    rows = rows or LARGE[name]
    model, fit, X_test = _prepared(who, name, X[:rows], y[:rows], X[-TEST_ROWS:], settings)
    started = time.process_time()
    fit()
    fitted = time.process_time()
    found = scores(name, model, X_test, y[-TEST_ROWS:])
    stages = {"stages": model.stages_} if who == OURS else {}
    return {"seconds": fitted - started, "predicting": time.process_time() - fitted, **found, **stages}


def _run(report, who, name):
    return report.run(f"{who}, {name}", on_one_core, ONE_THREAD, who=who, name=name)


@case
def forest_cover(report):
    """371,847 rows of covtype in seven classes, beside LightGBM's defaults and strong LightGBM."""
    if has_peer("lightgbm"):
        ours, _, strong = (_run(report, who, "covtype") for who in (OURS, "LightGBM", STRONG))
        report.target("mistakes", ours["error"], most=0.023)
        report.target("log loss over strong LightGBM's", ours["log_loss"] / strong["log_loss"], most=1)
        report.target("time over strong LightGBM's", ours["seconds"] / strong["seconds"], most=0.25)


@case
def large_tables(report):
    """A million flights, household, fremtpl2 and fars, beside the same two. Means of ratios are geometric."""
    if has_peer("lightgbm"):
        names = [name for name in LARGE if name != "covtype"]
        runs = [[_run(report, who, name) for who in (OURS, "LightGBM", STRONG)] for name in names]
        errors, times = ([ours[what] / strong[what] for ours, _, strong in runs] for what in ("error", "seconds"))
        report.target("error over strong LightGBM's", mean(errors), most=1)
        report.target("the same on the worst table", max(errors), most=1.02)
        report.target("time over strong LightGBM's", mean(times), most=2)


@case
def large_peers(report):
    """CatBoost and xRFM on the five large tables. It takes over an hour."""
    for who, module in (("CatBoost", "catboost"), ("xRFM", "xrfm")):
        for name in LARGE if has_peer(module) else ():
            _run(report, who, name)


def embeddings(rows, width=768, classes=10, latent=32):
    """Return simulated unit vectors, which lie near a curved surface of few dimensions, and their classes."""
    random = np.random.default_rng(0)
    y = random.integers(classes, size=rows)
    modes = random.normal(size=(classes, 4, latent))
    points = modes[y, random.integers(4, size=rows)] + 1.4 * random.normal(size=(rows, latent))
    X = np.tanh(points @ random.normal(size=(latent, width)) / latent**0.5) + 0.3 * random.normal(size=(rows, width))
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def classified(name, rows, who=OURS):
    from sklearn.linear_model import LogisticRegressionCV

    from krr_dask import AutoKernelClassifier

    warnings.simplefilter("ignore")
    X, y = embeddings(rows + 4000) if name == "embeddings" else shuffled(name)
    AutoKernelClassifier("fast", solver="local").fit(X[:400], np.arange(400) % 2)  # loads the compiled loops
    model = AutoKernelClassifier() if who == OURS else LogisticRegressionCV(Cs=[1, 10, 100], cv=3)
    started = time.perf_counter()
    model.fit(X[:rows], y[:rows])
    return {"seconds": time.perf_counter() - started, "error": 1 - model.score(X[rows:], y[rows:])}


@case
def many_classes(report):
    """16,000 letters in 26 classes, and 24,000 simulated embeddings of 768 numbers in ten. Wall time on all cores."""
    for name, rows in (("letter", 16_000), ("embeddings", 24_000)):
        found = report.run(f"{OURS}, {name}", classified, name=name, rows=rows)
        report.target(f"{name}: seconds", found["seconds"], most=60)
    report.run("logistic regression, embeddings", classified, name="embeddings", rows=24_000, who="linear")


def within_limit(name, rows, limit):
    from krr_dask import AutoKernelRegressor

    warnings.simplefilter("ignore")
    X, y = shuffled(name)
    AutoKernelRegressor("fast", solver="local").fit(X[:400], y[:400])  # loads the compiled loops
    started = time.perf_counter()
    model = AutoKernelRegressor(time_limit=limit).fit(X[:rows], y[:rows])
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "stages": model.stages_, **scores(name, model, X[-TEST_ROWS:], y[-TEST_ROWS:])}


@case
def time_limits(report):
    """2.98 million flights within 30 seconds to ten minutes. Wall time on one core."""
    errors = []
    for limit in (30, 120, 600):
        found = report.run(
            f"{OURS}, {limit} s", within_limit, ONE_THREAD, name="flights3m", rows=2_980_000, limit=limit
        )
        report.target(f"time over the limit of {limit} s", found["seconds"] / limit, most=1.15)
        errors.append(found["error"])
    worst = float(np.max(np.divide(errors[1:], errors[:-1])))
    report.target("the largest ratio of an error to that of the limit before", worst, most=1)
