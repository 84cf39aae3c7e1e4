"""The report's figures show the right thing the right way round. They are read back from the page's own drawing."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score


def drawing(space, title):
    """Return the SVG of the figure whose title starts this way."""
    page = (space.out / "report.html").read_text()
    return ElementTree.fromstring(re.search(f"<figcaption>{title}[^<]*</figcaption>(<svg.*?</svg>)", page)[1])


def points(line):
    return np.array([point.split(",") for point in line.get("points").split()], float)


def test_the_residual_map_is_red_where_the_targets_exceed_the_predictions(space):
    places = pd.DataFrame(np.random.default_rng(0).random((500, 2)), columns=["x", "y"])
    places[:50].assign(z=lambda f: 0.01 * f["x"]).to_csv(space.folder / "train.csv", index=False)
    in_south_east = (places["x"] > 0.5) & (places["y"] < 0.5)
    places.assign(z=np.where(in_south_east, 5, -5))[50:].to_csv(space.folder / "test.csv", index=False)
    space.run(data={"train": "train.csv", "test": "test.csv", "test_fraction": None, "target": "z"})
    svg = drawing(space, "Test rows: actual less predicted")
    cells = {}
    for path in svg.find("g"):
        red, _, blue = bytes.fromhex(path.get("fill")[1:])
        for start, row, length in re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d")):
            cells |= {(int(start) + step, int(row)): red > blue for step in range(int(length))}
    # Rows of cells count from the bottom up.
    offsets = np.array(list(cells)) / np.max(list(cells), axis=0) - 0.5
    clear = np.abs(offsets).min(axis=1) > 0.1
    expected = (offsets[:, 0] > 0) & (offsets[:, 1] < 0)
    np.testing.assert_array_equal(np.array(list(cells.values()))[clear], expected[clear])


def test_the_area_under_the_drawn_roc_curve_is_the_auc(space):
    space.run(data={"target": "garden"}, model={"loss": "logistic"})
    svg = drawing(space, "ROC curve")
    curve, diagonal = map(points, svg.findall("polyline"))
    across, up = ((curve - diagonal[0]) / (diagonal[1] - diagonal[0])).T
    expected = roc_auc_score(space.predictions["actual"], space.predictions["probability_True"])
    assert expected > 0.7
    assert np.diff(across) @ (up[1:] + up[:-1]) / 2 == pytest.approx(expected, abs=0.005)
    *_, x_name, y_name = svg.findall("text")
    assert (x_name.text, y_name.text) == ("false positive rate", "true positive rate")
    assert "rotate" in y_name.get("transform")
