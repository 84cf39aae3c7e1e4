"""Run the manual's examples at full size, and photograph parts of their reports. Needs Chromium."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: For each example: its report, the starts of the captions to show, and the picture's height.
PICTURES = {
    "table": ("diamonds", ("Beside", "Importance", "Effect of carat", "Coverage"), 680),
    "map": ("map", ("Prediction", "Standard deviation"), 400),
    "cluster": ("large", ("Beside", "Time by stage"), 470),
}


def examples():
    """The blocks of code in each, with their languages."""
    sections = (ROOT / "docs/examples.md").read_text("utf-8").split("\n## ")[1:]
    return {
        name: re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL) for name, text in zip(PICTURES, sections, strict=True)
    }


def follow(blocks, command):
    """In the current folder."""
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("large.yaml").write_text(code)
        else:
            for line in code.splitlines():
                command(*shlex.split(line, comments=True)[1:])


def timed_command(*words):
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "krr_dask", *words], check=True)
    print(f"{shlex.join(words)}: {time.monotonic() - started:.0f} s", flush=True)


def photograph(name):
    run, captions, height = PICTURES[name]
    head, body = Path(f"runs/{run}/report.html").read_text("utf-8").split("<body>")
    figures = re.findall(r"<figure><figcaption>.*?</figure>", body, re.DOTALL)
    shown = [next(own for own in figures if own.startswith(f"<figure><figcaption>{start}")) for start in captions]
    (part := Path("part.html").absolute()).write_text(
        f'{head}<body><div class="figures">{"".join(shown)}</div>', "utf-8"
    )
    flags = "--headless", "--no-sandbox", "--hide-scrollbars", f"--window-size=1000,{height}"
    subprocess.run(
        ["chromium", *flags, f"--screenshot={ROOT}/docs/pictures/{name}.png", part.as_uri()],
        check=True,
        capture_output=True,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            shutil.copy(ROOT / "configs/data/diamonds.csv.gz", ".")
            follow(examples()[name], timed_command)
            photograph(name)
