"""The manual's examples run, its tables follow the code, and every shipped job loads."""

import re
from pathlib import Path

import pytest

from krr_dask._jobs.config.job import load_jobs
from krr_dask._jobs.config.schema import SECTIONS, JobKeys, keys_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore::krr_dask.errors.TuningWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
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
            content = (page.parent / target if target else page).read_text("utf-8").lower()
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in content, (page, target, anchor)
