"""Run benchmarks beside their peers, and write a table and a plot. With no names, list them."""

import argparse
import importlib
import json
from dataclasses import asdict
from pathlib import Path

from harness import CASES, Report, text

for module in (
    "products",
    "exact",
    "account",
    "limits",
    "approximate",
    "small_job",
    "scale",
    "tuning",
    "convex",
    "faults",
    "hosts",
    "frames",
    "composed",
    "costs",
    "driver",
    "centres",
    "ingest",
    "spatial",
    "gaussian_processes",
    "tables",
    "small_tables",
    "large_tables",
    "large_jobs",
    "large_maps",
    "working",
    "serving",
):
    importlib.import_module(module)

PEERS = [
    "products",
    "exact_12k",
    "exact_25k_peer",
    "exact_hard",
    "approximations",
    "prediction",
    "two_workers",
    "small_job",
    "folds",
]


def table(reports):
    lines = []
    for report in reports:
        lines += [f"## {report['name']}", "", "| Contender | Seconds | Peak GB | Other figures |", "|---|---|---|---|"]
        for row in map(dict, report["rows"]):
            cells = [text(row.pop(name, "")) for name in ("contender", "seconds", "peak_gb")]
            lines.append(f"| {' | '.join(cells)} | {', '.join(f'{key} {text(value)}' for key, value in row.items())} |")
        lines += [
            "",
            *(
                f"- {'Met' if t['met'] else '**Missed**'}: {t['what']} is {text(t['value'])} ({t['wanted']})"
                for t in report["targets"]
            ),
            "",
        ]
    return "\n".join(lines)


def plot(reports, file):
    from matplotlib.figure import Figure

    rows = [(report["name"], row) for report in reports for row in report["rows"] if "seconds" in row]
    figure = Figure((13, 1 + 0.25 * len(rows)), layout="constrained")
    labels = [f"{name}: {row['contender']}" for name, row in rows]
    colours = ["#1f6fb2" if row["contender"].startswith("krr_dask") else "#999999" for _, row in rows]
    for axes, key in zip(figure.subplots(1, 3, sharey=True), ("seconds", "peak_gb", "rmse"), strict=True):
        axes.barh(labels[::-1], [row.get(key, 0) for _, row in rows][::-1], color=colours[::-1], log=key == "seconds")
        axes.set_xlabel({"peak_gb": "peak memory, GB", "rmse": "test RMSE"}.get(key, key))
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="benchmarks to run; or 'peers' for the speed comparisons, or 'all'")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    names = [name for given in arguments.names for name in {"all": CASES, "peers": PEERS}.get(given, [given])]
    if not names or set(names) - set(CASES):
        parser.exit(2 * bool(names), "".join(f"{name:18}{function.__doc__}\n" for name, function in CASES.items()))
    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        print(name, flush=True)
        report = Report(name)
        try:
            CASES[name](report)
        except RuntimeError as error:
            print(f"  FAILED: {error}", flush=True)
            failed.append(name)
        (arguments.out / f"{name}.json").write_text(json.dumps(asdict(report), indent=1))
    reports = [json.loads(file.read_text()) for name in CASES if (file := arguments.out / f"{name}.json").exists()]
    (arguments.out / "results.md").write_text(table(reports))
    plot(reports, arguments.out / "results.png")
    parser.exit(bool(failed), f"The table and the plot are in {arguments.out}.\n")


if __name__ == "__main__":
    main()
