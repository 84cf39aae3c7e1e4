"""What ``init`` makes of a table."""

import re

import numpy as np
import pandas as pd
import pytest

from krr_dask._jobs.config.job import load_jobs


def init(space, y, *flags, status=0, x=None):
    x = np.random.default_rng(0).random(len(y)) if x is None else x
    pd.DataFrame({"x": x, "y": y}).to_parquet(space.folder / "a.parquet", row_group_size=20)
    job = space.folder / "new.yaml"
    output = space.command("init", space.folder / "a.parquet", "--target", "y", "-o", job, *flags, status=status)
    return output, None if status else load_jobs(job)[0].settings


@pytest.mark.parametrize(
    ("y", "flags", "classifies", "remark"),
    [
        (np.arange(60) // 30, [], True, "is 0 or 1, so the task is classification"),
        (np.arange(60) % 2 * 2.0 - 1, [], True, "is -1 or 1"),
        (np.arange(60) % 2, ["--task", "regression"], False, None),
        (np.arange(70) // 10 + 1, [], False, "7 values, whole numbers from 1 to 7.*--task classification"),
        (np.arange(70) // 10 + 1, ["--task", "classification"], True, None),
        (np.arange(60), [], False, None),
        (np.arange(60) % 3 / 4, [], False, None),
    ],
)
def test_a_target_of_few_whole_numbers(space, y, flags, classifies, remark):
    output, settings = init(space, y, *flags)
    assert settings.classifies == classifies
    assert re.search(remark, output) if remark else "--task" not in output


def test_an_unknown_task_is_refused(space):
    assert "--task must be regression or classification" in init(space, np.arange(9), "--task", "rank", status=2)[0]


@pytest.mark.parametrize(("rows", "kernel"), [(19, "rbf"), (20, "learned")])
def test_the_kernel_is_learned_from_20_rows_on(space, rows, kernel):
    assert init(space, np.arange(rows) / 7)[1].kernel == kernel


@pytest.mark.parametrize(("code", "dtype"), [(-999.9999, "f8"), (-999.9999, "f4"), (-9999999, "f8"), (-1e30, "f8")])
def test_the_advised_missing_value_matches(space, code, dtype):
    x = np.where(np.arange(60) < 6, code, np.random.default_rng(0).random(60)).astype(dtype)
    advised = re.search(r"The value (\S+) recurs", init(space, np.arange(60) / 7, x=x)[0])[1]
    output, _ = init(space, np.arange(60) / 7, "--force", f"--na-value={advised}", x=x)
    assert "6 rows have missing values" in output
