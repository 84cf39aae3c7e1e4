"""Real kills of the driver or of workers, once in each step of a fit."""

import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

from distributed import WorkerPlugin


def _die_at_call(module, name, fatal, marker):
    module = importlib.import_module(f"krr_dask.{module}")
    function, calls = getattr(module, name), []

    @functools.wraps(function)
    def dying(*arguments, **keywords):
        calls.append(None)
        if len(calls) >= fatal and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)

    setattr(module, name, dying)


class Kills(WorkerPlugin):
    """Makes a process kill itself in each step, unless one has done so there before.

    ``steps`` gives for each step's name a module, a function in it, and the call of that function which is fatal.
    """

    def __init__(self, steps, folder):
        self.steps, self.folder = steps, folder

    def setup(self, worker=None):
        for step, (module, name, fatal) in self.steps.items():
            _die_at_call(module, name, fatal, self.folder / step)

    @property
    def have_all_happened(self):
        return all((self.folder / step).exists() for step in self.steps)

    def fit_through_them(self, model, X, y):
        """Fit in one new process after another, of which all but the last must be killed. Return its model."""
        (self.folder / "fit").write_bytes(pickle.dumps((self, model, X, y)))
        command, statuses = [sys.executable, "-m", __name__, self.folder], []
        while 0 not in statuses and len(statuses) <= len(self.steps):
            statuses.append(subprocess.run(command, cwd=Path(__file__).parents[2]).returncode)
        assert statuses == [-signal.SIGKILL] * len(self.steps) + [0], statuses
        return pickle.loads((self.folder / "model").read_bytes())


if __name__ == "__main__":
    kills, model, X, y = pickle.loads(Path(sys.argv[1], "fit").read_bytes())
    kills.setup()
    (kills.folder / "model").write_bytes(pickle.dumps(model.fit(X, y)))
