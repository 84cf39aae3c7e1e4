import json
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from krr_dask._cli import app


def houses(rows=300, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": random.uniform(30, 200, rows).round(2),
            "rooms": random.integers(1, 7, rows),
            "district": random.choice(["north", "south", "old town"], rows),
            "garden": random.random(rows) < 0.4,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
        }
    )
    premium = frame["district"].map({"north": 0, "south": 200, "old town": 500}) + 150 * frame["garden"]
    frame["price"] = (20 * frame["area"] + premium + 30 * random.normal(size=rows)).round(1)
    return frame


class Workspace:
    """A folder with a table and a job, and the command run in this process."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        houses().to_csv(folder / "houses.csv", index=False)

    def job(self, name="job.yaml", data=None, model=None, **rest):
        data = {"train": "houses.csv", "target": "price", "test_fraction": 0.2} | (data or {})
        model = {"alpha": 0.01, "gamma": 0.02} | (model or {})
        sections = {"data": data, "model": {key: value for key, value in model.items() if value is not None}}
        (self.folder / name).write_text(json.dumps(sections | {"output": "out"} | rest, indent=1))
        return self.folder / name

    def command(self, *arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result.output

    def run(self, *flags, status=0, **job):
        return self.command("run", self.job(**job), *flags, status=status)

    @property
    def metrics(self):
        return json.loads((self.out / "metrics.json").read_text())

    @property
    def predictions(self):
        return pd.read_parquet(self.out / "predictions.parquet")


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def spawn():
    """Starts ``python -m ...`` processes, and ends them after the test."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        started.append(subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
