"""LIBSVM files give the matrix that was saved, whichever of its indices each file reaches."""

import bz2
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from krr_dask import KernelRidge, load_model
from krr_dask._data.location import Location
from krr_dask._data.rows import dense
from krr_dask._jobs.config.job import load_jobs
from krr_dask._tables import dividing, libsvm
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.table import Table
from krr_dask.errors import DataWarning, InputError

LINEAR = {"kernel": "linear", "gamma": None, "alpha": 1e-8}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(libsvm, "_BLOCK_BYTES", 500)


def rows(density=0.5, width=6):
    X = sparse.random(200, width, density, random_state=0).toarray().round(4)
    return X, X @ np.arange(1.0, width + 1)


def dump(path, X, y, first=1, **options):
    dump_svmlight_file(X, y, str(path), zero_based=not first, **options)
    return path


def read(table, skip=0):
    batches = [batch.columns for batch, _ in table.batches(["X", "label"], (0, skip), rows=7)]
    return np.vstack([np.column_stack([dense(own["X"]), own["label"]]) for own in batches])


@pytest.mark.parametrize("name", ["a.svm", "a.libsvm.bz2", "a9a.t"])
@pytest.mark.parametrize(("density", "width", "first"), [(0.5, 6, 1), (0.05, 40, 0)])
def test_the_saved_matrix_is_read_from_any_row(tmp_path, name, density, width, first):
    X, y = rows(density, width)
    text = dump(tmp_path / "plain", X, y, first, comment="a note 0:1 99:1", query_id=np.arange(200)).read_bytes()
    text = b"\xef\xbb\xbf" + text.replace(b"\n", b" \r\n\r\n", 30)
    (tmp_path / name).write_bytes(bz2.compress(text) if name.endswith("bz2") else text)
    table = Table(Location.of(tmp_path / name), [], Dialect())
    assert (table.row_count(), table.numbering) == (200, (first, width, density > 0.1))
    for skip in (0, 133):
        np.testing.assert_allclose(read(table, skip), np.column_stack([X, y])[skip:])


def test_files_share_one_width_and_are_divided(tmp_path, monkeypatch):
    monkeypatch.setattr(dividing, "_TEXT_BYTES", 1500)
    X, y = rows()
    X[:50, [0, -1]] = 0
    for number, part in enumerate((slice(50), slice(50, None))):
        dump(tmp_path / f"{number}.svm", X[part], y[part], 0)
    table = Table(Location.of(tmp_path), [], Dialect())
    groups = dividing.divided(itertools.starmap, table, ["X"], 48)
    assert len(groups) > 3
    found = np.vstack([read(table.narrowed([piece[:2] for piece in group])) for group in groups])
    np.testing.assert_allclose(found, np.column_stack([X, y]))


@pytest.mark.parametrize("line", ["1 3:1 2:1", "1,2 1:1", "1:1 2:1", "1 1:x", "1 2", "1 99999999999:1"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "a.svm").write_text("# note\n" + "1 1:1 2:1\n" * 100 + line)
    with pytest.raises(InputError, match="line 102 is not LIBSVM"):
        read(Table(Location.of(tmp_path / "a.svm"), [], Dialect()))


def predict(space, model, file, status=0):
    output = space.command("predict", model, file, "-o", space.folder / "p.csv", status=status)
    return output, None if status else pd.read_csv(space.folder / "p.csv")["prediction"]


@pytest.mark.parametrize(("density", "width", "first"), [(0.5, 6, 1), (0.1, 20, 0)])
def test_a_narrower_file_has_the_training_files_features(space, density, width, first):
    X, y = rows(density, width)
    narrow = X[:30] * ~np.isin(np.arange(width), [0, width - 1])
    truth = narrow @ np.arange(1.0, width + 1)
    dump(space.folder / "a.svm", X, y, first)
    test = dump(space.folder / "b.svm", narrow, truth, first)
    space.run(data={"train": "a.svm", "test": "b.svm", "target": "label", "test_fraction": None}, model=LINEAR)
    np.testing.assert_allclose(space.predictions["prediction"], truth, atol=1e-5)
    model = space.out / "model.zarr"
    np.testing.assert_allclose(load_model(model).predict(X), y, atol=1e-5)
    np.testing.assert_allclose(predict(space, model, test)[1], truth, atol=1e-5)
    output, found = predict(space, model, dump(test, np.column_stack([X, y]), y, first))
    assert "The features beyond are left out" in output
    np.testing.assert_allclose(found, y, atol=1e-5)
    if first:
        assert "has the index 0" in predict(space, model, dump(test, X, y, 0), status=2)[0]


def test_a_model_from_python_says_how_it_takes_the_indices(space):
    X, y = rows()
    model = KernelRidge().fit(X, y)
    model.save(space.folder / "m.zarr")
    X[:, -1] = 0
    for first in (0, 1):
        output, found = predict(space, space.folder / "m.zarr", dump(space.folder / "a.svm", X, y, first))
        assert ("number its features from 1" in output) == bool(first)
        np.testing.assert_allclose(found, model.predict(X))


def test_init_takes_the_format_and_two_labels_for_classes(space):
    X, y = rows(width=1)
    file, job = dump(space.folder / "a.txt", X, np.where(y > 0.3, 1, -1)), space.folder / "new.yaml"
    space.command("init", file, "--target", "label", "-o", job, "--format", "libsvm")
    (loaded,) = load_jobs(job)
    assert (loaded.keys.data.format, loaded.settings.classifies) == ("libsvm", True)


def test_one_based_files_are_not_read_as_zero_based_in_silence(tmp_path):
    X, y = rows()
    (parts := tmp_path / "parts").mkdir()
    trained = Table(Location.of(dump(parts / "a.svm", X, y, 0)), [], Dialect()).numbering
    with pytest.raises(InputError, match="has no index 0, but the training data numbers its features from 0 to 5"):
        Table(Location.of(dump(parts / "b.svm", X, y, 1)), [], Dialect()).number_as(trained)
    with pytest.warns(DataWarning, match="has no index 0.*if it counts from 1"):
        Table(Location.of(dump(tmp_path / "c.svm", X[:, :-1], y, 1)), [], Dialect()).number_as(trained)
    with pytest.warns(DataWarning, match="b.svm is read in that way, though it has no index 0"):
        Table(Location.of(parts), [], Dialect())
