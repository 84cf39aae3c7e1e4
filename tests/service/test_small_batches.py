"""A few rows, as mappings or a frame, get what they get among many, with no plan or task."""

import datetime
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, KernelRidge, kernels
from krr_dask._estimators import base
from krr_dask._tables import frames
from krr_dask.errors import DataWarning, InputError
from tests.conftest import houses

pytestmark = pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
TRAIN, NEW = houses(400), houses(300, 1).drop(columns="price")
ROW = NEW.iloc[0].to_dict()


@pytest.fixture(scope="module", params=[{}, {"solver": "local", "cell_size": 30}], ids=["exact", "local"])
def model(request):
    return AutoKernelRegressor("fast", **request.param).fit(TRAIN.drop(columns="price"), TRAIN.price)


def test_plain_rows_need_no_context_and_no_general_coding(model, monkeypatch):
    expected = np.column_stack([model.predict(NEW), *model.predict_interval(NEW)])
    monkeypatch.delattr(base, "open_context")
    monkeypatch.delattr(frames, "coded_input")
    rows = NEW.to_dict("records")
    for given, count in [(rows[0], 1), (rows[:2], 2), (tuple(rows[:20]), 20), (NEW[:1], 1), (NEW.iloc[:5, ::-1], 5)]:
        found = np.column_stack([model.predict(given), *model.predict_interval(given)])
        np.testing.assert_allclose(found, expected[:count], rtol=1e-9)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.DataWarning")
@pytest.mark.parametrize(
    "change",
    [
        {"sold": "2020-06-01"},
        {"sold": "2020-06-01T12:30:00+02:00"},
        {"sold": datetime.date(2020, 6, 1)},
        {"sold": np.datetime64("2020-06-01")},
        {"sold": None, "area": float("nan")},
        {"sold": pd.NaT, "district": None},
        {"area": "70.5", "rooms": np.int8(3), "garden": "yes"},
        {"district": " north", "note": ["passed", "over"]},
        {"district": "west"},
    ],
    ids=str,
)
def test_a_mapping_is_read_as_a_frame_of_it_is(model, change):
    with warnings.catch_warnings(record=True) as of_frame:
        warnings.simplefilter("always")
        expected = model.predict(pd.DataFrame([ROW | change] * 1000))[:1]
    with warnings.catch_warnings(record=True) as of_mapping:
        warnings.simplefilter("always")
        np.testing.assert_allclose(model.predict(ROW | change), expected, rtol=1e-9)
    assert len(of_mapping) == len(of_frame)


def test_a_frames_values_serve_in_its_place(model):
    np.testing.assert_allclose(model.predict(NEW.to_numpy()), model.predict(NEW))


def test_faults_of_a_mapping_are_named(model):
    misspelt = {name.replace("area", "aera"): value for name, value in ROW.items()}
    for rows, message in [
        (misspelt, "Row 0 has no key 'area'. Did you mean 'aera'"),
        ([ROW, {}], "Row 1 has no key"),
        ([ROW, [1, 2]], "Row 1 is a list"),
        (NEW[:3].to_dict("list"), "A mapping is one row"),
        (ROW | {"area": np.inf}, "infinity in column 'area'"),
        (ROW | {"sold": "2020-13-45"}, "'sold'"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(rows)
    with pytest.raises(InputError, match="without column names"):
        KernelRidge().fit([[1.0], [2.0]], [1, 2]).predict({"a": 1})


def test_many_threads_share_a_fresh_model(model):
    expected = model.predict(NEW)
    fresh = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(fresh.predict, NEW.to_dict("records"))))
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert b"Service" not in pickle.dumps(fresh)


def test_added_rows_are_not_answered_from_the_old_model():
    numbers = NEW[["area", "rooms"]]
    kernel = kernels.Matern(30.0) * kernels.Periodic(4, columns=["rooms"]) + kernels.Nugget() + kernels.Linear()
    model = KernelRidge(0.1, kernel=kernel).fit(numbers[:50], NEW.area[:50])
    row = numbers.iloc[60].to_dict() | {"other": "text"}
    before = model.predict(row)
    model.partial_fit(numbers[50:], -NEW.area[50:])
    assert model.predict(row) == pytest.approx(model.predict(numbers)[60], rel=1e-7) != before


def test_a_classifier_takes_mappings():
    model = AutoKernelClassifier("fast").fit(TRAIN.drop(columns=["price", "district"])[:100], TRAIN.district[:100])
    assert model.predict(ROW).tolist() == model.predict(NEW)[:1].tolist()
    np.testing.assert_allclose(model.predict_proba([ROW]), model.predict_proba(NEW)[:1], rtol=1e-9)


def test_rows_beyond_the_range_are_counted_in_one_warning(model):
    far = NEW.assign(area=np.where(NEW.index < 7, 1e7, NEW.area))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(NEW)
    for rows, count in [(far, 7), (far[:3], 3), (ROW | {"area": -1e4}, 1)]:
        with pytest.warns(DataWarning, match=f"^{count} rows .* {count} in 'area', which went from 30") as caught:
            model.predict(rows)
        assert len(caught) == 1
    with pytest.warns(DataWarning, match="'sold', which went from 2020-01-0. to 2022-06"):
        model.predict(ROW | {"sold": "2031-01-01"})
