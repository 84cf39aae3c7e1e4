"""Each solver's measured peak stays within its plan, and the plan within the limit."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

MEASURE = """
import json, re, sys
import numpy as np, zarr
from krr_dask import AutoKernelRegressor, KernelRidge
from krr_dask._training import fit
from krr_dask._tuning.learned import learner

rows, features, settings = json.loads(sys.argv[1])
chunks = (min(2000, 500_000 // features), features)
X = zarr.create_array(sys.argv[2], shape=(rows, features), chunks=chunks, dtype="f8", compressors=None)
for start in range(0, rows, 2000):
    X[start : start + 2000] = np.random.default_rng(start).random((2000, features))
y = np.random.default_rng(0).normal(size=rows)
if "effort" in settings:
    model = AutoKernelRegressor(**settings)
else:
    model = KernelRidge(**{"kernel": "rbf", "fit_intercept": True, "tol": 1e-3} | settings)
model.fit(X[:600], y[:600])  # loads the compiled loops

plans, plan_fit = [], fit.plan_fit
fit.plan_fit = learner.plan_fit = lambda *arguments: plans.append(plan_fit(*arguments)) or plans[-1]

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

open("/proc/self/clear_refs", "w").write("5")  # resets the recorded peak
before = kilobytes("VmRSS")
model.fit(X, y)
print(1024 * (kilobytes("VmHWM") - before), plans[0][0].cost.memory)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("rows", "features", "settings", "limit"),
    [
        (4000, 8, {"solver": "dense"}, 300e6),
        (12_000, 8, {"solver": "cg", "alpha": 0.01, "gamma": 2}, 200e6),
        (12_000, 8, {"solver": "cg", "kernel": "matern", "alpha": 1e-3, "preconditioner": "neighbors"}, 200e6),
        (4000, 4000, {"solver": "cg", "block_size": 200}, 310e6),
        (200_000, 100, {"solver": "nystrom", "n_components": 200, "route": "gram"}, 200e6),
        (16_000, 8, {"solver": "nystrom", "n_components": 1500, "route": "cg", "gamma": 2}, 250e6),
        (4000, 8, {"solver": "nystrom", "n_components": 4000, "gamma": 8, "tol": 0.01}, 130e6),
        (16_000, 8, {"solver": "random_features", "n_components": 1500, "route": "gram"}, 250e6),
        (200_000, 100, {"solver": "primal", "kernel": "linear"}, 200e6),
        (
            200_000,
            2,
            {
                "solver": "cg",
                "kernel": "matern",
                "nu": 0.5,
                "length_scale": 0.3,
                "summation": "tree",
                "preconditioner": "neighbors",
            },
            420e6,
        ),
        (400_000, 2, {"solver": "cg", "kernel": "matern", "length_scale": 0.02, "summation": "regions"}, 330e6),
        (400_000, 40, {"solver": "local", "cell_size": 200}, 330e6),
        (200_000, 8, {"solver": "local", "effort": "fast"}, 250e6),
    ],
    ids=[
        "dense",
        "cg",
        "cg-cells",
        "cg-spilled-rows",
        "nystrom-gram",
        "nystrom-cg",
        "nystrom-tiled",
        "random_features",
        "primal",
        "tree",
        "regions",
        "local",
        "stages",
    ],
)
@pytest.mark.heavy
def test_the_peak_is_within_the_plan(tmp_path, rows, features, settings, limit):
    problem = json.dumps([rows, features, settings | {"memory_limit": limit}])
    peak, planned = map(
        float, subprocess.check_output([sys.executable, "-c", MEASURE, problem, tmp_path / "X.zarr"]).split()
    )
    assert peak <= planned <= limit
