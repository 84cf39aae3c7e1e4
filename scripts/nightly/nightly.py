"""Train tonight's model, and put it in service unless the one in service is clearly better.

Run it in a folder that has job.yaml and orders/. The day to run for may be given; the default is today.
"""

import datetime
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

FAILED_THE_GATE = 4
#: The file that a server loads, and a note of the model that it was exported from.
SERVED, SOURCE = Path("service/model.onnx"), Path("service/source.txt")


def krr_dask(*arguments, allowed=(0,)):
    status = subprocess.run([sys.executable, "-m", "krr_dask", *map(str, arguments)]).returncode
    if status not in allowed:
        sys.exit(status)
    return status


today = datetime.date.fromisoformat(sys.argv[1]) if sys.argv[1:] else datetime.date.today()
yesterday = today - datetime.timedelta(days=1)
tonight = Path(f"runs/{today}")

krr_dask("run", "job.yaml", "--set", f"date={today}")

gate = ["--filter", f"dt == {yesterday}", "--require", "r2 > 0.5", "-o", tonight / "evaluation.html"]
if SOURCE.exists():
    gate += ["--against", SOURCE.read_text()]
if krr_dask("evaluate", tonight / "model.zarr", "orders", *gate, allowed=(0, FAILED_THE_GATE)) == 0:
    krr_dask("export", tonight / "model.zarr", "-o", SERVED)
    SOURCE.write_text(str(tonight / "model.zarr"))
elif not SERVED.exists():
    sys.exit("Tonight's model failed the gate, and none is in service.")

# A server needs only these lines, with NumPy and onnxruntime.
session = onnxruntime.InferenceSession(SERVED)
order = {"km": np.array([4.0]), "vehicle": np.array(["bike"])}
minutes, lower, upper = session.run(["prediction", "lower", "upper"], order)
bounds = f"{lower[0]:.0f} to {upper[0]:.0f}"
print(f"{SOURCE.read_text()} is in service: 4 km by bike takes {minutes[0]:.0f} minutes, {bounds}.")
