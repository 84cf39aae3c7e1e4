"""The manual's examples run, its tables follow the code, and every shipped job loads."""

import re
from pathlib import Path

import pandas as pd
import pytest

from krr_dask._jobs.config.job import load_jobs
from krr_dask._jobs.config.schema import SECTIONS, JobKeys, keys_of
from scripts import make_pictures, make_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    text = "" if page.name == "examples.md" else page.read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.heavy
@pytest.mark.parametrize("name", make_pictures.PICTURES)
@pytest.mark.slow
def test_the_worked_examples_at_a_small_size(name, space, monkeypatch):
    monkeypatch.chdir(space.folder)
    pd.read_csv(ROOT / "configs/data/diamonds.csv.gz")[::150].to_csv("diamonds.csv.gz", index=False)
    blocks = [
        (
            language,
            re.sub(r"rows = [\d_]+", "rows = 1600", code).replace("effort: fast", "effort: fast, cell_size: 200"),
        )
        for language, code in make_pictures.examples()[name]
    ]
    make_pictures.follow(blocks, space.command)
    assert next(space.folder.glob("runs/*/report.html")).stat().st_size > 5000


def test_the_readmes_commands(space, monkeypatch):
    monkeypatch.chdir(space.folder)
    make_pictures.follow([("sh", examples(PAGES[0], "sh")[0])], space.command)
    assert list(pd.read_csv("predictions.csv")) == ["prediction", "lower", "upper"]


def test_the_reference_follows_the_docstrings():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "run scripts/make_reference.py"


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
@pytest.mark.heavy
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(page, "python"))
    assert "assert " in code
    exec(code, {"__name__": __name__})


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in examples(page, "yaml")], ids=lambda text: text.split()[-1]
)
def test_job_examples(text, space):
    (space.folder / "job.yaml").write_text(text)
    space.command("run", space.folder / "job.yaml")
    assert list(space.folder.glob("runs/**/report.html"))


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_every_config_loads_and_has_a_plan(file, space):
    assert all(job.location(job.keys.data.train).exists() for job in load_jobs(file))
    assert "* " in space.command("plan", file, "--set", "model.tiles=auto")


def test_every_key_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [
        key for section in (JobKeys, *SECTIONS.values()) for key in keys_of(section) if f"`{key}`" not in text
    ] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            content = (
                (page.parent / target if target else page).read_bytes().lower().replace(b",", b"")
            )  # as anchors do
            assert not anchor or f"# {anchor.replace('-', ' ')}\n".encode() in content, (page, target, anchor)
