"""The manual's nightly script, run as it says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.heavy
def test_a_good_model_goes_into_service_and_a_spoilt_one_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/service.md").read_text("utf-8"), re.DOTALL)[0], {})
    shutil.copytree(ROOT / "scripts/nightly", ".", dirs_exist_ok=True)

    def night(day):
        result = subprocess.run([sys.executable, "nightly.py", day], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    assert "runs/2025-03-30/model.zarr is in service: 4 km by bike takes 24 minutes" in night("2025-03-30")
    served = Path("service/model.onnx").read_bytes()
    for file in Path("orders").glob("dt=2025-02-*/*"):
        orders = pd.read_parquet(file)
        orders.assign(minutes=orders.minutes + 12).to_parquet(file, index=False)
    output = night("2025-03-31")
    assert "Starting from the earlier kernel" in output and "is clearly worse than" in output
    assert "runs/2025-03-30/model.zarr is in service" in output and Path("service/model.onnx").read_bytes() == served
