"""What parsing stores, and the digests that name it, are those of format 1."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from krr_dask._data.location import Location
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.source import Source
from krr_dask._ingest.staging import _StagingCheckpoint
from krr_dask._ingest.tally import Tally
from krr_dask._tables.coding import Coding


def test_released_records_are_written_again_as_they_were(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/formats-1.zip", tmp_path)
    for pattern, record in (("train@*", _StagingCheckpoint), ("train-tally-*", Tally)):
        stored = Location.of(max(tmp_path.glob(f"interrupted/work/data-*/checkpoints/{pattern}"))).read_arrays()
        again = record.from_state(stored).to_state()
        assert list(again) == list(stored)
        np.testing.assert_equal(again, stored)
    attributes = json.loads((tmp_path / "finished/model.zarr/zarr.json").read_text())["attributes"]
    coding = attributes["krr_dask"]["interface"]["coding"]
    assert json.dumps(Coding.from_json(coding).to_json()) == json.dumps(coding)


SHOPS = pd.DataFrame({"shop": [f"s{i % 30}" for i in range(90)], "x": np.arange(90) % 7, "y": np.arange(90) % 5})


@pytest.mark.parametrize(
    ("texts", "apart", "same"),
    [
        ([SHOPS[["x", "y"]][i::12].to_csv(index=False) for i in range(12)], False, True),
        ([SHOPS[["x"]][i::12].to_csv(index=False) for i in range(12)], True, False),
        ([SHOPS[:30].to_csv(index=False), SHOPS[30:].to_csv(index=False)], False, False),
        ([SHOPS.to_csv(index=False)], False, True),
        ([SHOPS.to_csv(index=False) + "Total,267,180\n"], False, False),
    ],
    ids=["parts", "parts-with-targets-apart", "short-first-file", "one-file", "total"],
)
def test_the_digest_is_of_the_bytes_alone_unless_they_do_not_decide_the_rows(tmp_path, texts, apart, same):
    (folder := tmp_path / "parts").mkdir()
    for number, text in enumerate(texts):
        (folder / f"part.{number}.csv").write_text(text)
    np.save(tmp_path / "y.npy", SHOPS["y"])
    keys = DataKeys.checked({"train": "parts", "target": {"path": "y.npy"} if apart else "y"})
    found = Source(keys, Location.of(folder), Location.of(tmp_path / "y.npy") if apart else None, False).fingerprint()

    def of_bytes(files):
        digests = (f" [] {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in sorted(files))
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    assert (found == [of_bytes(folder.iterdir()), *[of_bytes([tmp_path / "y.npy"])] * apart]) == same
