"""Rows that depend on each other are held out together."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold

from krr_dask import AutoKernelClassifier, AutoKernelRegressor, KernelRidgeCV, load_model
from krr_dask._data.rows import Block
from krr_dask._tuning.learned import design
from krr_dask._tuning.near_copies import near_copy_share
from krr_dask._tuning.repeats import effective_rows, find_repeats
from krr_dask.errors import InputError, TuningWarning

RANDOM = np.random.default_rng(0)
X, X_NEW = RANDOM.normal(size=(200, 4)), RANDOM.normal(size=(2000, 4))


def signal(X):
    return np.sin(X[:, 0] + X[:, 1]) + 0.5 * X[:, 2]


Y, Y_NEW = (signal(rows) + 0.3 * RANDOM.normal(size=len(rows)) for rows in (X, X_NEW))
TWICE = np.tile(X, (2, 1)), np.tile(Y, 2)


def coverage(model):
    low, high = model.predict_interval(X_NEW)
    return np.mean((low <= Y_NEW) & (high >= Y_NEW))


def unit_count(X, y):
    block = Block(0, np.asarray(X, float), np.asarray(y, float)[:, None], np.ones(len(y)))
    repeats = find_repeats(block, len(y))
    return len(y) if repeats is None else len(set(repeats.units(block)))


def test_repeats_are_told_from_rows_that_coincide_by_chance():
    random = np.random.default_rng(1)
    levels, noise = random.integers(0, 30, (400, 2)), random.normal(size=400)
    indicators = np.eye(30)[levels[:, 0]]
    assert unit_count(*TWICE) == unit_count(TWICE[0], noise) == 200
    assert unit_count(TWICE[0][:, :1], TWICE[1]) == 200
    assert unit_count(np.tile(indicators[:200], (2, 1)), TWICE[1]) == 200
    assert unit_count(indicators, noise) == unit_count(indicators, noise > 0) == unit_count(levels % 5, noise) == 400


def test_copies_are_found_among_answers_of_yes_or_no():
    answers = np.random.default_rng(1).random((200, 14)) < 0.25
    assert unit_count(np.tile(answers, (2, 1)), TWICE[1] > 0) < 230
    assert unit_count(answers[:, :4], Y > 0) == 200


def test_groups_are_worth_their_rows_only_as_far_as_those_differ():
    groups = np.arange(200) // 5
    assert effective_rows(X[groups], groups) == pytest.approx(40)
    assert effective_rows(X, groups) == pytest.approx(200, rel=0.05)


def test_copies_change_neither_predictions_nor_intervals_for_new_rows(tmp_path):
    once, twice = AutoKernelRegressor("fast").fit(X, Y), AutoKernelRegressor("fast").fit(*TWICE)
    assert np.std(twice.predict(X_NEW) - once.predict(X_NEW)) < 0.03
    assert 0.85 < coverage(twice) < 0.95
    assert twice.feature_importances_[3] < 0.01
    assert np.abs(twice.predict_gradient(X + 1e-7)).max() < 5
    twice.save(tmp_path / "model")
    # A row that is known keeps most of its own target.
    assert np.std(load_model(tmp_path / "model").predict(X) - Y) < 0.3 * np.std(once.predict(X) - Y)


def test_one_row_with_many_copies_does_not_set_the_intervals():
    easiest = np.abs(Y - signal(X)).argmin()
    index = np.append(np.arange(200), np.full(600, easiest))
    assert coverage(AutoKernelRegressor("fast").fit(X[index], Y[index])) > 0.85


@pytest.mark.parametrize(
    "rows",
    [np.vstack([X, X.round(3)]), np.column_stack([TWICE[0], np.arange(400)])],
    ids=["rounded", "numbered"],
)
def test_near_copies_get_a_warning(rows):
    with pytest.warns(TuningWarning, match="About 50% of the rows have the target of another row"):
        AutoKernelRegressor("fast").fit(rows, TWICE[1])


def test_coarse_columns_and_targets_make_no_near_copies():
    random = np.random.default_rng(4)
    levels = random.integers(0, 3, (1000, 3)).astype(float)
    scores = np.round(levels[:, :1] / 2 + random.normal(size=(1000, 1)))
    assert near_copy_share(Block(0, levels, scores, np.ones(1000))) < 0.05


@pytest.mark.filterwarnings("ignore:On held-out rows")
@pytest.mark.parametrize("count", [2, 3, 7])
def test_a_few_groups_are_fitted_with_a_warning(count):
    with pytest.warns(TuningWarning, match=f"Only {count} group"):
        model = AutoKernelRegressor("fast").fit(X[:84], Y[:84], groups=np.arange(84) % count)
    assert model.score(X_NEW, Y_NEW) > 0.5


def test_a_large_table_keeps_copies_together_too(monkeypatch):
    monkeypatch.setattr(design, "FEW_ROWS", 100)
    assert coverage(AutoKernelRegressor("fast", cv=0.4).fit(*TWICE)) > 0.85


def test_copies_do_not_make_a_classifier_confident():
    chances = AutoKernelClassifier("fast").fit(TWICE[0], TWICE[1] > 0).predict_proba(X_NEW)
    assert chances.max(axis=1).mean() == pytest.approx(np.mean(chances.argmax(axis=1) == (Y_NEW > 0)), abs=0.04)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("described", [False, True], ids=["a level alone", "a level with its own numbers"])
def test_levels_that_new_rows_will_have_too_keep_their_effects(described):
    random = np.random.default_rng(2)
    shops, effects = random.integers(0, 30, 400), random.normal(size=30)
    frame = pd.DataFrame({"shop": [f"s{shop}" for shop in shops]})
    if described:
        frame[["area", "rent"]] = X[shops, :2]
    model = AutoKernelRegressor("fast").fit(frame, effects[shops] + 0.3 * random.normal(size=400))
    assert np.std(model.predict(frame) - effects[shops]) < 0.15


@pytest.mark.parametrize(("cv", "few_rows"), [(None, 3000), (GroupKFold(3), 3000), (0.5, 10)], ids=str)
def test_intervals_hold_for_new_groups(cv, few_rows, monkeypatch):
    monkeypatch.setattr(design, "FEW_ROWS", few_rows)
    groups, random = np.repeat(np.arange(70), 5), np.random.default_rng(3)
    rows = X[groups] + 0.02 * random.normal(size=(350, 4))
    y = Y[groups] + 0.03 * random.normal(size=350)
    model = AutoKernelRegressor("fast", cv=cv).fit(rows, y, groups=[f"g{group}" for group in groups])
    assert coverage(model) > 0.84


def test_a_job_keeps_its_groups_and_its_copies_together(space):
    groups = np.repeat(np.arange(100), 3)
    table = pd.DataFrame(X[groups], columns=list("abcd")).assign(y=Y[groups], site=groups)
    model = {"kernel": "learned", "effort": "fast", "alpha": None, "gamma": None}
    data = {"train": "rows.csv", "target": "y", "features": list("abcd")}
    for name, jitter, split in (("copies", 0, "random"), ("groups", 0.01, {"group": "site"})):
        table.assign(a=table.a + jitter * X_NEW[:300, 0]).to_csv(space.folder / "rows.csv", index=False)
        space.run(data=data | {"split": split}, model=model, output=name)
        assert coverage(load_model(space.folder / name / "model.zarr")) > 0.84


def test_folds_that_part_copies_get_a_warning():
    with pytest.warns(TuningWarning, match="100% of the held-out rows repeat a training row"):
        AutoKernelRegressor("fast", cv=KFold(2)).fit(*TWICE)
    with pytest.warns(TuningWarning, match="100% of the rows are copies"):
        KernelRidgeCV([1e-6, 1], kernel="rbf", gamma=0.3).fit(*TWICE)
    with warnings.catch_warnings(action="error"):
        KernelRidgeCV([1e-6, 0.3, 100], kernel="rbf", gamma=0.3).fit(TWICE[0], signal(TWICE[0]) + Y_NEW[:400] / 3)


@pytest.mark.parametrize(
    ("groups", "message"),
    [(np.zeros(200), "All the rows are in one group"), (np.arange(7), "one label for each"), ([None] * 200, "missing")],
)
def test_groups_that_cannot_be_used_are_refused(groups, message):
    with pytest.raises(InputError, match=message):
        AutoKernelRegressor().fit(X, Y, groups=groups)
