"""What the likelihood learns, joint draws, and precomputed kernels in storage."""

import tempfile
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from harness import case, has_peer, krr_dask, measured, rmse, timed
from spatial import points, satellite_part, scores


def warm_up():
    """Load the compiled loops, as a process that has fitted before has them."""
    from krr_dask import KernelRidgeCV

    for rows in (100, 3500):
        KernelRidgeCV(kernel="matern", nu=0.7, cv="likelihood").fit(*points(rows, 2, False))


def stretched(scale, by_hand=False):
    from krr_dask import KernelRidgeCV, kernels

    random, truth = np.random.default_rng(0), kernels.Rotated(kernels.Matern([8, 1]), 45)
    X = random.uniform(0, 50, (4000, 2))
    y = np.linalg.cholesky(truth(X, X) + 0.01 * np.eye(len(X))) @ random.normal(size=len(X))
    X = X @ truth.matrix.T if by_hand else X
    warm_up()
    model = KernelRidgeCV(kernel="matern", length_scale=scale, cv="likelihood")
    seconds, _ = timed(lambda: model.fit(X[:2000], y[:2000]))
    return {"seconds": seconds, "rmse": rmse(model.predict(X[2000:]), y[2000:])}


@case
def rotated_field(report):
    """2,000 points of a field that is stretched 8:1 at 45 degrees, beside the same points rotated by hand."""
    own = report.run("krr_dask, full", stretched, scale="full")
    report.run("krr_dask, per_feature", stretched, scale="per_feature")
    by_hand = report.run("krr_dask, rotated by hand", stretched, scale="per_feature", by_hand=True)
    report.target("error over that by hand", own["rmse"] / by_hand["rmse"], most=1.05)


def off_period():
    from krr_dask import KernelRidgeCV, kernels

    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, 25, (500, 1)), axis=0)
    y = np.sin(2 * np.pi * t[:, 0] / 1.03) + 0.5 * np.cos(4 * np.pi * t[:, 0] / 1.03) + 0.05 * random.normal(size=500)
    warm_up()
    model = KernelRidgeCV(kernel=kernels.Periodic(1.0), length_scale="auto", cv="likelihood")
    seconds, _ = timed(lambda: model.fit(t[:400], y[:400]))
    return {"seconds": seconds, "period": model.kernel_.period, "r2": model.score(t[400:], y[400:])}


def mauna_loa(weekly, peer):
    """The same four terms for both, from the start of scikit-learn's example, with the period free."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process import kernels as theirs
    from statsmodels.datasets import co2

    from krr_dask import KernelRidgeCV, kernels

    series = co2.load_pandas().data["co2"]
    series = (series if weekly else series.resample("MS").mean()).dropna()
    t = ((series.index - pd.Timestamp("1958-01-01")).days / 365.25).to_numpy()[:, None]
    y = series.to_numpy() - series.mean()
    ours = kernels.RBF, kernels.Periodic, kernels.Matern
    rbf, periodic, matern = (theirs.RBF, theirs.ExpSineSquared, theirs.Matern) if peer else ours
    kernel = 50.0**2 * rbf(50.0) + 2.0**2 * rbf(100.0) * periodic(1.0, 1.0) + 0.5**2 * matern(1.0) + 0.1**2 * rbf(0.1)
    if peer:
        model = GaussianProcessRegressor(kernel + theirs.WhiteKernel(0.1**2))
    else:
        model = KernelRidgeCV(kernel=kernel, length_scale="auto", cv="likelihood")
    warm_up()
    with warnings.catch_warnings(action="ignore"):
        seconds, _ = timed(lambda: model.fit(t, y), 1 if weekly else 2)
    found = model.log_marginal_likelihood_value_ if peer else model.log_marginal_likelihood_
    return {"seconds": seconds, "rows": len(y), "log_likelihood": round(float(found), 3)}


@case
def periods(report):
    """A period of 1.03 from a start of 1, and Mauna Loa's carbon dioxide beside scikit-learn."""
    report.target("R2 of the forecast", report.run("krr_dask, 1.03", off_period)["r2"], least=0.99)
    if has_peer("statsmodels"):
        own = report.run("krr_dask, monthly", mauna_loa, weekly=False, peer=False)
        peer = report.run("scikit-learn, monthly", mauna_loa, weekly=False, peer=True)
        report.target("gain in log likelihood", own["log_likelihood"] - peer["log_likelihood"], least=-0.005)
        report.target("time over scikit-learn's", own["seconds"] / peer["seconds"], most=0.1)
        report.run("krr_dask, weekly", mauna_loa, weekly=True, peer=False)


def satellite_model(terms, scale, nu):
    from krr_dask import KernelRidgeCV, kernels

    first = kernels.Matern(nu=0.5)
    kernel = {"kernel": "matern" if terms == 1 else sum([first] * (terms - 1), first), "length_scale": scale}
    kernel |= {"nu": nu} if terms == 1 or nu == "auto" else {}
    model = KernelRidgeCV(**kernel, coordinates="lonlat", trend="linear", solver="exact", cv="likelihood")
    warm_up()
    seconds, _ = timed(lambda: model.fit(*satellite_part("train")))
    X = satellite_part("test")[0]
    found = {"seconds": seconds, "log_likelihood": round(model.log_marginal_likelihood_), "kernel": repr(model.kernel_)}
    return found | scores(model.predict(X), model.predict_std(X, noise=True))


@case
def satellite_by_likelihood(report):
    """Heaton's temperatures with ever more left open. The likelihood alone chooses among the models."""
    models = [(1, "auto", 0.5), (1, "full", 0.5), (2, "full", 0.5), *((terms, "full", "auto") for terms in (1, 2, 3))]
    found = [
        report.run(f"krr_dask, {terms} x matern, {scale}, nu {nu}", satellite_model, terms=terms, scale=scale, nu=nu)
        for terms, scale, nu in models
    ]
    likeliest = max(found, key=lambda figures: figures["log_likelihood"])
    report.target("RMSE of the likeliest", likeliest["rmse"], most=1.5)
    report.target("CRPS of the likeliest", likeliest["crps"], most=0.78)


@case
def satellite_draws(report):
    """100 joint draws on all the 150,000 cells of Heaton's grid, from a stored model to NetCDF."""
    import xarray as xr

    from krr_dask import KernelRidgeCV

    X, y = satellite_part("train")
    model = KernelRidgeCV(kernel="matern", nu=0.5, coordinates="lonlat", trend="linear", cv="likelihood")
    model.fit(pd.DataFrame(X, columns=["lon", "lat"]), y)
    grid = {
        name: np.linspace(column.min(), column.max(), size)
        for name, column, size in zip(("lon", "lat"), X.T, (500, 300), strict=True)
    }
    with tempfile.TemporaryDirectory() as folder:
        stored, source, out = (Path(folder) / name for name in ("model.zarr", "grid.nc", "draws.nc"))
        model.save(stored)
        xr.Dataset({"y": (("lat", "lon"), np.full((300, 500), np.nan))}, grid).to_netcdf(source)
        seconds, peak, _ = measured(
            krr_dask("predict", stored, source, "--samples", 100, "--memory-limit", "2GB", "-o", out)
        )
        with xr.open_dataset(out) as maps:
            cells = ((maps["samples"] - maps["prediction"]) ** 2).mean("sample").to_dataframe("variance").reset_index()
    cells = cells[::7]
    ratio = float(np.mean(cells["variance"] / model.predict_std(cells[["lon", "lat"]]) ** 2))
    report.add("krr_dask", seconds=seconds, peak_gb=peak, variance_over_predicted=ratio)
    report.target("seconds", seconds, most=120)
    report.target("peak GB", peak, most=2)


def argo_parts():
    frame = pd.read_parquet(datasets.path("argo.parquet"))
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))]
    X, y, count = frame[["lon", "lat", "day"]].to_numpy(), frame["y"].to_numpy(), len(frame) * 4 // 5
    return X[:count], y[:count], X[count:], y[count:]


def argo_ours(nu):
    from krr_dask import KernelRidgeCV

    X, y, X_test, y_test = argo_parts()
    model = KernelRidgeCV(kernel="matern", nu=nu, coordinates="lonlat", trend="quadratic", cv="likelihood")

    def work():
        return model.fit(X, y).predict(X_test), model.predict_std(X_test, noise=True)

    warm_up()
    seconds, found = timed(work)
    learned = {"km": float(model.length_scale_[0]), "days": float(model.length_scale_[2]), "nu": model.nu_}
    return {"seconds": seconds} | learned | scores(*found, y_test)


def argo_gpboost():
    """Its Vecchia model for space and time at its defaults, with the same kernel, distances and trend."""
    import gpboost
    from sklearn.preprocessing import PolynomialFeatures

    def prepared(X):
        lon, lat = np.radians(X[:, :2]).T
        places = np.column_stack(
            [(X[:, 2] - 736_375) / 100, np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
        )
        return places, PolynomialFeatures(2).fit_transform(places)[:, :-1]  # the last square follows from the others

    def work():
        model = gpboost.GPModel(
            gp_coords=prepared(X)[0], cov_function="matern_space_time", cov_fct_shape=0.5, gp_approx="vecchia"
        )
        model.fit(y=y, X=prepared(X)[1])
        places, terms = prepared(X_test)
        return model.predict(gp_coords_pred=places, X_pred=terms, predict_var=True, predict_response=True)

    X, y, X_test, y_test = argo_parts()
    seconds, found = timed(work)
    return {"seconds": seconds} | scores(found["mu"], np.sqrt(found["var"]), y_test)


@case
def argo(report):
    """Ocean temperatures in space and time, with a fifth held out: the fit, the predictions and their deviations."""
    own = report.run("krr_dask", argo_ours, nu=0.5)
    report.run("krr_dask, nu learned", argo_ours, nu="auto")
    if has_peer("gpboost"):
        peer = report.run("GPBoost", argo_gpboost)
        for name, most in (("rmse", 1), ("crps", 1), ("seconds", 1 / 3)):
            report.target(f"{name} over GPBoost's", own[name] / peer[name], most=most)


def stored_steps(chunks):
    """Time the products of a fit, beside reading the whole array."""
    import zarr

    from krr_dask import KernelRidge, kernel_matrix
    from krr_dask._operators.given import Given

    X = np.random.default_rng(0).normal(size=(6000, 6))
    times, product = [], Given.product

    def timed_product(*arguments):
        seconds, result = timed(lambda: product(*arguments))
        times.append(seconds)
        return result

    Given.product = timed_product
    with tempfile.TemporaryDirectory() as folder:
        K = zarr.create_array(folder, shape=(6000, 6000), chunks=chunks, dtype=float)
        kernel_matrix(X, chunks=chunks).store(K, lock=False)
        model = KernelRidge(0.1, kernel="precomputed", memory_limit="280MB")
        seconds, _ = timed(lambda: model.fit(K, np.sin(X[:, 0])))
        reading, _ = timed(lambda: K[:].shape, 3)
    return {"seconds": seconds, "iterations": model.n_iter_, "step": float(np.median(times)), "reading": reading}


@case
def stored_matrix(report):
    """A precomputed kernel of 288 MB in Zarr, fitted within 280 MB: a step beside one reading."""
    for chunks in ((1000, 1000), (250, 6000), (2048, 2048)):
        own = report.run(f"krr_dask, chunks {chunks}", stored_steps, chunks=chunks)
        report.target(f"chunks {chunks}: a step over a reading", own["step"] / own["reading"], most=1.5)
