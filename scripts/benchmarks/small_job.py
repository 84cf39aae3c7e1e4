"""What a job costs when the fit costs nothing."""

import sys
import tempfile
from pathlib import Path

import datasets
import pandas as pd
from exact import KIN40K
from harness import case, krr_dask, measured, write_job

BY_HAND = """
import sys, joblib, pandas as pd
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
train, test = train_test_split(pd.read_csv(sys.argv[1] + "/small.csv"), test_size=0.2)
model = make_pipeline(StandardScaler(), KernelRidge(alpha=0.01, kernel="rbf", gamma=0.15))
model.fit(train.drop(columns="y"), train["y"])
test.assign(prediction=model.predict(test.drop(columns="y"))).to_parquet(sys.argv[1] + "/predictions.parquet")
joblib.dump(model, sys.argv[1] + "/model.joblib")
"""


@case
def small_job(report):
    """A job of 500 rows, beside the same work as a pandas and scikit-learn script."""
    with tempfile.TemporaryDirectory() as folder:
        pd.read_parquet(datasets.path("kin40k.parquet")).head(500).to_csv(Path(folder) / "small.csv", index=False)
        file = write_job(folder, "job", {"train": "small.csv", "target": "y", "test_fraction": 0.2}, KIN40K)
        commands = {
            "krr_dask": krr_dask("run", file, "--force"),
            "script": [sys.executable, "-c", BY_HAND, folder],
            "krr_dask --help": krr_dask("--help"),
        }
        own, peer, _ = (
            report.add(label, seconds=min(measured(command)[0] for _ in range(3)))
            for label, command in commands.items()
        )
    report.target("time over the script's", own["seconds"] / peer["seconds"], most=1.3)
