"""A large input, parsed in tasks or read in place, gives the rows that pandas or parsing in turn gives."""

import logging
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._data.rows import dense
from krr_dask._ingest import blocks, parallel, read_in_place, section_task, staging
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.reading import ingest
from krr_dask._ingest.source import Source
from krr_dask._jobs import run
from krr_dask._jobs.config.job import load_jobs
from krr_dask._jobs.job_plan import forecast
from krr_dask._jobs.outcome import noted
from krr_dask._jobs.predict import reading, spool
from krr_dask._runtime.budget import Budget
from krr_dask._runtime.opening import open_context
from krr_dask._tables import delimited, dividing
from krr_dask.errors import InputError
from tests.conftest import houses

FRAME = houses(1200).assign(
    sold=np.arange(1200) * 7 % 900 + 10**9, district=lambda own: own["district"].where(own.index < 900, "new town")
)
NUMBERS = FRAME[["area", "rooms", "price"]]


@pytest.fixture(autouse=True)
def small_sections(monkeypatch):
    monkeypatch.setattr(dividing, "_TEXT_BYTES", 9000)
    monkeypatch.setattr(dividing, "_TYPED_BYTES", 12000)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(blocks, "_MOST_ROWS", 70)
    monkeypatch.setattr("krr_dask._ingest.source._FIRST_ROWS", 50)
    monkeypatch.setattr("krr_dask._ingest.sample._ROWS", 50)


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(read_in_place, "_LARGE_COPY_BYTES", 0)


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=3, memory_limit="3GB", **options) as cluster:
        yield cluster


def parsed(folder, path, how=ingest, apart=None, classifies=False, memory=None, **keys):
    target = {"path": apart} if apart else "price"
    keys = DataKeys.checked({"train": str(path), "target": target} | keys)
    location = Location.of(path if "://" in str(path) else folder / path)
    with noted() as notes, open_context(memory) as base:
        source = Source(keys, location, apart and Location.of(folder / apart), classifies)
        with base.checkpointed(Location.of(folder / how.__name__), keep=True) as context:
            data = how(context, source, context.scratch / "train", None)
            names = ["numbers", "codes", "y", "w", "ids"]
            groups = data.in_groups(context, lambda placed: [block.read(names) for block, _, _ in placed])
            rows = blocks.joined([block for group in groups for block in group])
    rows |= {"numbers": dense(rows["numbers"]), "ids": rows["ids"].to_pydict()}
    facts = data.layout, data.levels, data.counts, data.conventions, {*notes, *data.layout.notes}
    tasks = len(list(folder.glob("ingest/train*-sections/*")))
    return SimpleNamespace(data=data, rows=rows, facts=facts, tasks=tasks)


def as_in_turn(folder, path, **keys):
    found, expected = parsed(folder, path, **keys), parsed(folder, path, staging.stage_in_turn, **keys)
    np.testing.assert_equal(found.rows, expected.rows)
    assert found.facts == expected.facts
    return found


def lines(frame=FRAME, **options):
    return frame.to_csv(index=False, **options).splitlines(keepends=True)


def replaced(at, *new):
    return "".join([*lines()[:at], *new, *lines()[at:]]).encode()


TEXTS = {
    "plain": ("".join(lines()).encode(), {}),
    "titled-quoted-crlf": (b'A 5" title\r\n\r\n' + "".join(lines(quoting=2, lineterminator="\r\n")).encode(), {}),
    "no-last-break": ("".join(lines()).strip().encode("utf-8-sig"), {}),
    "cp1252": ("".join(lines(sep=";", decimal=",")).replace("o", "ö").encode("cp1252"), {"encoding": "cp1252"}),
    "gaps": (replaced(700, "\n", "1,2\n", "?,1,north,True,1000000007,5\n", "a,1,x,True,,5\n"), {"missing": "mean"}),
    "total": (replaced(1201, f"Total,{FRAME['rooms'].sum()},,,,{FRAME['price'].sum()}\n"), {}),
    "classes": ("".join(lines()).encode(), {"target": "district", "classifies": True, "id": ["rooms"]}),
    "late-column": ("".join(lines(FRAME.assign(late=FRAME["area"][800:]))).encode(), {"missing": "mean"}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_ranges_of_text_give_the_rows_levels_counts_and_notes_of_parsing_in_turn(tmp_path, name):
    text, keys = TEXTS[name]
    (tmp_path / "d.csv").write_bytes(text)
    found = as_in_turn(tmp_path, "d.csv", **keys)
    assert found.tasks > 3
    if name != "gaps":
        np.testing.assert_array_equal(found.rows["numbers"][:, 0], FRAME["area"])


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (replaced(500, '1,1,"a' + "\n9,9,north,True,1000000007,9" * 2 + '",True,1000000007,5\n'), {}),
        (replaced(500, '1,1,5" pipe,True,1000000007,"5\n"\n'), {}),
        (replaced(500, "1,1,north,True,1000000007,5\r"), {}),
        ("".join(lines()).encode("utf-16"), {"encoding": "utf-16"}),
    ],
    ids=["cell-of-lines", "even-quotes", "lone-return", "utf-16"],
)
def test_text_whose_lines_may_not_be_rows_is_read_whole(tmp_path, text, keys):
    (tmp_path / "d.csv").write_bytes(text)
    assert as_in_turn(tmp_path, "d.csv", **keys).tasks == 0


def test_a_row_like_a_total_at_the_end_of_a_range_is_data(tmp_path):
    rows = ["shop,1.5,2\n"] * 1800
    text = "kind,x,price\n" + "".join(rows)
    rows[text.count("\n", 0, len(text) // 2) - 1] = "Mean,1.5,2\n"
    (tmp_path / "d.csv").write_text("kind,x,price\n" + "".join(rows))
    found = parsed(tmp_path, "d.csv")
    assert (found.tasks, found.data.counts.rows) == (2, 1800)


def test_the_first_error_names_its_line(tmp_path):
    bad = "oops,1,north,True,1000000007,5\n"
    (tmp_path / "d.csv").write_text("".join([*lines()[:700], bad, *lines()[700:], bad]))
    with pytest.raises(InputError, match="line 701 has 'oops'"):
        parsed(tmp_path, "d.csv")


def test_each_file_keeps_its_own_conventions_and_a_tie_goes_to_the_file_before(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    days = pd.Series(pd.to_datetime(["2021-03-25"] * 20 + ["2021-03-04"] * 1180))
    for name, form, own in (
        ("a.csv", "%d/%m/%Y", days),
        ("b.csv", "%m/%d/%Y", days),
        ("c.csv.gz", "%m/%d/%Y", days[20:]),
    ):
        NUMBERS.assign(sold=own).dropna().to_csv(folder / name, index=False, date_format=form)
    found = as_in_turn(tmp_path, "parts")
    assert found.tasks > 6
    expected = (pd.concat([days, days, days[20:]]) - pd.Timestamp(0)).dt.days
    np.testing.assert_array_equal(found.rows["numbers"][:, 2], expected)


def test_levels_are_limited_across_sections_and_late_ones_shrink_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 5000)
    NUMBERS.assign(shop=[f"s{at // 12}" for at in range(1200)]).to_csv(tmp_path / "d.csv", index=False)
    assert as_in_turn(tmp_path, "d.csv").data.sizes.max() <= 1.5 * 4 * 16
    shutil.rmtree(tmp_path / "ingest")
    monkeypatch.setattr("krr_dask._ingest.parsing.MOST_DISTINCT", 80)
    with pytest.raises(InputError, match="'shop' has more than 80 levels"):
        parsed(tmp_path, "d.csv")


def save(folder, form):
    """Returns the path and the keys that read it."""
    if form == "parquet":
        gappy = FRAME.assign(
            area=FRAME["area"].where(FRAME.index % 97 > 0), sold=np.where(FRAME.index < 10, "1,5", "1,250")
        )
        gappy.to_parquet(folder / "d.parquet", row_group_size=250)
        return "d.parquet", {"missing": "drop"}
    if form == "partitions":
        FRAME.assign(part=FRAME.index // 100).to_parquet(folder / "d", partition_cols=["part"], index=False)
        return "d", {"target": "district", "classifies": True}
    if form == "zarr":
        for name, chunk in zip(NUMBERS, (130, 50, 77), strict=True):
            zarr.open_group(folder / "d.zarr").create_array(name, data=NUMBERS[name].to_numpy(), chunks=(chunk,))
        return "d.zarr", {}
    for kind in "Xy":
        (folder / kind).mkdir()
    for number, rows in enumerate((slice(0, 333), slice(333, None))):
        np.save(folder / f"y/{number}.npy", FRAME["price"][rows])
    for number, rows in enumerate((slice(0, 650), slice(650, None))):
        X = NUMBERS.to_numpy()[rows, :2]
        sparse.save_npz(folder / f"X/{number}", sparse.csr_matrix(X)) if form == "npz" else np.save(
            folder / f"X/{number}", X
        )
    return "X", {"apart": "y"}


@pytest.mark.parametrize("form", ["parquet", "partitions", "zarr", "npy", "npz"])
def test_typed_input_gives_the_same_blocks_staged_or_in_place(tmp_path, form, request):
    path, keys = save(tmp_path, form)
    staged = as_in_turn(tmp_path, path, **keys)
    assert staged.tasks > 1
    shutil.rmtree(tmp_path / "ingest")
    request.getfixturevalue("in_place")
    for _ in ("parsed", "resumed"):
        left = parsed(tmp_path, path, **keys)
        assert (left.tasks == 0) == (form != "npz")
        np.testing.assert_equal((left.rows, left.data.sizes), (staged.rows, staged.data.sizes))


@pytest.mark.parametrize("same_date", [False, True])
def test_a_change_between_passes_is_an_error(tmp_path, in_place, same_date):
    path, keys = save(tmp_path, "npy")
    block = parsed(tmp_path, path, **keys).data.blocks[-1]
    before = (file := tmp_path / "X/1.npy").stat()
    np.save(file, np.load(file) + 1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + (not same_date)))
    with pytest.raises(InputError, match="changed during the job"):
        block.read(["y"])


def test_readers_that_would_crowd_the_fit_lead_to_a_copy(tmp_path, in_place):
    path, keys = save(tmp_path, "parquet")
    assert parsed(tmp_path, path, **keys).data.reader_bytes
    assert parsed(tmp_path, path, memory="80MB", **keys).tasks
    with (
        open_context() as base,
        read_in_place.beside_readers(replace(base, budget=Budget(900e6, 0, 7)), 70e6) as context,
    ):
        assert (context.runner.threads, context.budget.threads, context.budget.driver) == (4, 4, 620e6)


def test_the_plan_counts_no_disk_for_input_that_stays_in_place(space, request):
    path, keys = save(space.folder, "parquet")
    (job,) = load_jobs(space.job(data={"train": path} | keys), [])
    assert forecast(job).staged > 0
    request.getfixturevalue("in_place")
    assert forecast(job).staged == 0


def test_a_store_that_changes_while_tasks_parse_it_is_an_error(tmp_path, monkeypatch):
    path, parse = save(tmp_path, "zarr")[0], section_task.parse

    def overwriting(source, batch, *rest):
        if batch.first > 600:
            zarr.open_array(tmp_path / path / "area")[:5] = 0
        return parse(source, batch, *rest)

    monkeypatch.setattr(section_task, "parse", overwriting)
    with pytest.raises(InputError, match="changed while it was being read"):
        parsed(tmp_path, path)


def test_an_interrupted_parse_resumes_and_a_damaged_block_is_made_again(tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / "d.csv", index=False)
    parse, firsts = section_task.parse, []
    monkeypatch.setattr(section_task, "parse", lambda *own: parse(*own) if own[1].first < 800 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        parsed(tmp_path, "d.csv")
    monkeypatch.setattr(section_task, "parse", lambda *own: firsts.append(own[1].first) or parse(*own))
    as_in_turn(tmp_path, "d.csv")
    assert min(firsts) > 500
    firsts.clear()
    parsed(tmp_path, "d.csv")
    assert not firsts
    min(tmp_path.glob("ingest/train-sections/*/*")).write_bytes(b"")
    as_in_turn(tmp_path, "d.csv")


def test_parsing_begun_in_turn_is_finished_in_turn(tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / "d.csv", index=False)
    with monkeypatch.context() as format_1:
        parse = staging.parse
        format_1.setattr(parallel, "is_large", lambda *_: False)
        format_1.setattr(staging, "parse", lambda *own: parse(*own) if own[1].first < 800 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            parsed(tmp_path, "d.csv")
    assert as_in_turn(tmp_path, "d.csv").tasks == 0


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.slow
def test_a_job_has_one_answer_in_turn_on_threads_and_on_workers(space, monkeypatch, in_place, cluster, form):
    frame = FRAME.assign(area=FRAME["area"].where(FRAME.index % 50 > 0))
    path = space.folder / f"d.{form}"
    frame.to_csv(path, index=False) if form == "csv" else frame.to_parquet(path, row_group_size=200)
    data = {"train": path.name, "missing": "mean"}
    data |= {"test": path.name, "test_fraction": None} if form == "csv" else {"split": {"time": "sold"}}
    job = {"data": data, "model": {"solver": "dense"}}
    with monkeypatch.context() as in_turn:
        in_turn.setattr(parallel, "is_large", lambda *_: False)
        space.run(**job)
    expected, identity = space.predictions, space.metrics["job"]
    monkeypatch.setattr(run, "_LARGE_BYTES", 0)
    monkeypatch.delattr(staging, "parse")
    for rest in ({}, {"cluster": {"address": cluster.scheduler_address}})[form == "csv" :]:
        if rest:
            monkeypatch.setattr(section_task, "parse", None)  # the workers have their own
        output = space.run("--force", **job, **rest)
        assert ("in place" in output, "The driver" in output) == (form == "parquet", False)
        pd.testing.assert_frame_equal(space.predictions, expected, rtol=1e-7)
        assert space.metrics["job"] == identity


def predicted(space, name, *flags):
    output = space.command("predict", "out/model.zarr", name, "-o", "p.csv.gz", "--keep", "sold", *flags)
    return pd.read_csv(space.folder / "p.csv.gz"), sorted(line for line in output.splitlines() if " rows " in line)


@pytest.fixture
def fitted(space, monkeypatch):
    """A model, and new rows with gaps, unseen levels, and decimal commas that show only midway through the file."""
    monkeypatch.chdir(space.folder)
    FRAME[:800].to_csv("d.csv", index=False)
    space.run(data={"train": "d.csv", "missing": "drop", "exclude": ["sold"]}, model={"solver": "dense"})
    frame = FRAME.assign(area=FRAME["area"].where(FRAME.index % 50 > 0))
    frame.to_parquet("new.parquet", row_group_size=200)
    late = (
        frame["area"]
        .map(lambda area: f"{area:.1f}".replace(".", ","))
        .where(frame.index > 500, "80")
        .where(frame.index < 800, "85,125")
    )
    frame.assign(area=late.where(frame["area"].notna())).to_csv("new.csv", index=False, sep=";")
    monkeypatch.setattr(dividing, "_TYPED_BYTES", 5000)
    monkeypatch.setattr(spool, "_FILE_ROWS", 100)


@pytest.mark.parametrize("name", ["new.csv", "new.parquet"])
def test_predicting_in_sections_gives_the_rows_and_the_notes_of_reading_in_turn(
    space, fitted, monkeypatch, cluster, name
):
    with monkeypatch.context() as in_turn:
        in_turn.setattr(reading, "is_worth_dividing", lambda *_: False)
        expected, notes = predicted(space, name)
    assert len(notes) == 2 and expected["prediction"].isna().sum() == 24
    np.testing.assert_array_equal(expected["sold"], FRAME["sold"])
    monkeypatch.setattr(spool, "_predict", None)  # which only reading in turn calls
    for flags in ((), ("--address", cluster.scheduler_address)):
        found, own = predicted(space, name, *flags)
        pd.testing.assert_frame_equal(found, expected, rtol=1e-12)
        assert own == notes


@pytest.mark.parametrize("name", ["new.csv", "new.parquet"])
@pytest.mark.parametrize("then_in_turn", [False, True])
def test_a_prediction_in_sections_resumes_either_way(space, fitted, monkeypatch, name, then_in_turn):
    (expected, notes), append, appended = predicted(space, name), spool.Spool._append, []

    def appending(own, values, *rest):
        append(own, values, *rest)
        appended.append(sum(map(len, values)))
        if len(appended) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(spool.Spool, "_append", appending)
    space.command("predict", "out/model.zarr", name, "-o", "p.csv.gz", "--keep", "sold", status=130)
    if then_in_turn:
        monkeypatch.setattr(reading, "is_worth_dividing", lambda *_: False)
    found, own = predicted(space, name)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-12)
    assert own == notes and sum(appended) == 1200 - 24


@pytest.mark.parametrize("probed", [True, False], ids=["at-once", "midway"])
def test_the_driver_parses_and_copies_what_workers_cannot_see(tmp_path, in_place, cluster, caplog, monkeypatch, probed):
    url = f"memory://{tmp_path.name}/d.parquet"
    NUMBERS.to_parquet(url, row_group_size=200)
    if not probed:
        monkeypatch.setattr("krr_dask._ingest.readers._seen", lambda _: True)
    with Client(cluster), caplog.at_level(logging.INFO, "krr_dask"):
        found = parsed(tmp_path, url)
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)
    assert caplog.text.count(f"The driver parses {url}. Not every worker can read it") == 1
    np.testing.assert_array_equal(found.rows["y"][:, 0], FRAME["price"])
