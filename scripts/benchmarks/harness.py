"""Each contender runs in a process of its own, so that its peak memory is its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

CASES = {}


def case(function):
    """Register a benchmark: a function of a ``Report``."""
    CASES[function.__name__] = function
    return function


def has_peer(module):
    """Peers that are hard to install are used only where they can be imported."""
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"  skipped: {module} is not installed", flush=True)
    return found


def rmse(predicted, actual):
    return float(np.sqrt(np.mean((predicted - actual) ** 2)))


def timed(work, repeats=1):
    """The least time of several runs, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return min(times), result


def measured(command, environment=None, check=True):
    """Wall seconds, peak resident gigabytes and standard output of a command."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=os.environ | (environment or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if check and process.returncode:
            raise RuntimeError(f"{command[:6]} ended with status {process.returncode}:\n{errors.read()[-2000:]}")
        return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output.read()


def krr_dask(*arguments):
    return [sys.executable, "-m", "krr_dask", *map(str, arguments)]


def write_job(folder, name, data, model, **rest):
    file = Path(folder) / f"{name}.yaml"
    file.write_text(json.dumps({"data": data, "model": model, "output": name} | rest, default=str))
    return file


@dataclass
class Report:
    name: str
    rows: list = field(default_factory=list)
    targets: list = field(default_factory=list)

    def add(self, label, **figures):
        self.rows.append({"contender": label} | figures)
        print(f"  {label}: " + ", ".join(f"{key} {text(value)}" for key, value in figures.items()), flush=True)
        return figures

    def run(self, label, function, environment=None, **arguments):
        """Call a module's function in a fresh process. It returns its own ``seconds`` and other figures."""
        code = f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(**{arguments!r})))"
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        _, peak, output = measured([sys.executable, "-c", code], {"PYTHONPATH": path} | (environment or {}))
        return self.add(label, peak_gb=peak, **json.loads(output.splitlines()[-1]))

    def job(self, label, file):
        seconds, peak, _ = measured(krr_dask("run", file, "--force"))
        metrics = json.loads((file.with_suffix("") / "metrics.json").read_text())
        scores = {name: value for name, value in metrics.get("test", {}).items() if isinstance(value, float)}
        facts = {
            name: metrics.get(name)
            for name in ("n_train", "iterations", "residual", "preconditioner_rank", "stage_seconds")
        }
        return self.add(label, seconds=seconds, peak_gb=peak, **facts, **scores)

    def target(self, what, value, least=None, most=None):
        met = (least is None or value >= least) and (most is None or value <= most)
        wanted = " and ".join(
            f"at {word} {bound:g}" for word, bound in (("least", least), ("most", most)) if bound is not None
        )
        self.targets.append({"what": what, "value": value, "wanted": wanted, "met": bool(met)})
        print(f"  {'met' if met else 'MISSED'}: {what} = {text(value)} ({wanted})", flush=True)


def text(value):
    if isinstance(value, dict):
        return "; ".join(f"{key} {text(item)}" for key, item in value.items() if item >= 0.01)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
