"""Write the outputs of finished jobs and of a learning curve. Run it with the release that is to be kept."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

LEARNED = {"kernel": "learned", "effort": "fast"}
#: The target, the model's keys, and the flags of ``predict``.
JOBS = {
    "learned": ("price", LEARNED, []),
    "learned-classes": ("grade", LEARNED | {"task": "classification"}, []),
    "given": ("price", {"kernel": "matern", "length_scale": 3, "alpha": 0.05}, ["--std"]),
}


def shops(rows=150):
    """A table with a gap, a text, a date and a whole-number code."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "area": np.where(random.random(rows) < 0.1, np.nan, random.uniform(30, 200, rows).round(1)),
            "side": random.choice(["north", "south", "old town"], rows),
            "code": random.choice([36061000100, 36061000200], rows),
            "day": pd.date_range("2024-01-01", periods=rows, freq="31h"),
        }
    )
    price = table.area.fillna(90) + 40 * (table.side == "south") + 25 * (table.code % 200 == 0)
    price = (price + 5 * random.normal(size=rows)).round(1)
    return table.assign(price=price, grade=np.array(list("abc"))[np.digitize(price, [110, 170])])


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def command(*arguments):
            subprocess.run([sys.executable, "-m", "krr_dask", *arguments], cwd=folder, check=True)

        shops().to_csv(folder / "shops.csv", index=False)
        for label, (target, model, flags) in JOBS.items():
            data = {"train": "shops.csv", "target": target, "features": ["area", "side", "code", "day"]}
            data |= {"categorical": ["code"], "missing": "mean", "test_fraction": 0.2}
            (folder / f"{label}.yaml").write_text(json.dumps({"data": data, "model": model, "output": label}))
            command("run", f"{label}.yaml")
            command("predict", f"{label}/model.zarr", "shops.csv", "-o", f"{label}.csv", *flags)
        command("curve", "given.yaml")
        for page in [*folder.glob("*/job.yaml"), *folder.glob("**/*.html")]:  # they hold this folder's path
            page.unlink()
        (folder / "expected.json").write_text(json.dumps({label: flags for label, (_, _, flags) in JOBS.items()}))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
