"""A fit across three hosts that share only an S3 server: network namespaces on a bridge. Needs root and iproute2."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from harness import case, krr_dask, measured, write_job
from large_maps import IN_REGIONS, map_table

HOSTS = {"hub": 1, "driver": 2, "a": 3, "b": 4}
S3 = {
    "key": "test",
    "secret": "test",
    "endpoint_url": "http://10.77.0.1:9000",
    "client_kwargs": {"region_name": "eu-west-1"},
}
SCHEDULER = "tcp://10.77.0.2:8786"
QUIET = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def namespace(host):
    return f"krr-{os.getpid()}-{host}"


def ip(host, *arguments):
    return subprocess.check_output(["ip", "-n", namespace(host), *arguments])


def on(host, command):
    """The command in a host's network, with a scratch folder that no other host can see."""
    private = 'mount -t tmpfs none /mnt && TMPDIR=/mnt exec "$@"'
    return ["ip", "netns", "exec", namespace(host), "sh", "-c", private, "sh", *map(str, command)]


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as stack:
        for host, number in HOSTS.items():
            subprocess.run(["ip", "netns", "add", namespace(host)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace(host)])
            ip(host, "link", "set", "lo", "up")
            if host == "hub":
                ip(host, "link", "add", "eth0", "type", "bridge")
            else:
                ip("hub", "link", "add", f"to-{host}", "type", "veth", "peer", "name", "eth0", "netns", namespace(host))
                ip("hub", "link", "set", f"to-{host}", "master", "eth0", "up")
            ip(host, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip(host, "link", "set", "eth0", "up")

        def start(host, command):
            process = subprocess.Popen(on(host, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        python = [sys.executable, "-m"]
        start("hub", [*python, "moto.server", "-H", "10.77.0.1", "-p", 9000])
        start("driver", [*python, "dask", "scheduler", "--host", SCHEDULER, *QUIET])
        for host in "ab":
            start(
                host,
                [
                    *python,
                    "dask",
                    "worker",
                    SCHEDULER,
                    "--host",
                    f"10.77.0.{HOSTS[host]}",
                    "--nthreads",
                    1,
                    "--no-nanny",
                    *QUIET,
                ],
            )
        yield


def with_s3(statement):
    code = f"import s3fs; fs = s3fs.S3FileSystem(**{S3!r}); {statement}"
    return measured(on("driver", [sys.executable, "-c", code]))[2]


def worker_bytes():
    counters = [json.loads(ip(host, "-j", "-s", "link", "show", "eth0"))[0]["stats64"] for host in "ab"]
    return sum(own["rx"]["bytes"] + own["tx"]["bytes"] for own in counters)


def passes(rows, count):
    """On the driver's host: products with recomputed tiles, and the workers' traffic for each."""
    from distributed import Client

    from krr_dask._operators.direct import Direct
    from krr_dask._operators.rows import RowStore
    from krr_dask._runtime.opening import open_context
    from krr_dask.kernels import RBF
    from krr_dask.kernels._binding import bind
    from krr_dask.kernels._bound import Space

    X = datasets.split("flights3m", rows)[0]
    with Client(SCHEDULER), open_context() as context:
        operator = Direct(bind(RBF(), Space(8)), RowStore.in_memory(context.runner, X, 2500))
        operator.product(X[:, :1], np.float32)
        totals = [worker_bytes()]
        for _ in range(count):
            operator.product(X[:, :1], np.float32)
            totals.append(worker_bytes())
        return np.diff(totals).tolist()


def traffic(report):
    moved = {}
    for rows in (20_000, 80_000, 200_000, 400_000):
        code = (
            f"import hosts; hosts.namespace = lambda host: f'krr-{os.getpid()}-{{host}}'; "
            f"print(hosts.passes({rows}, 7))"
        )
        printed = measured(on("driver", [sys.executable, "-c", code]), {"PYTHONPATH": str(Path(__file__).parent)})
        each = np.array(json.loads(printed[2])) / 1e6
        # Blocks of rows move too, in the passes that give a worker tiles whose rows it does not hold.
        moved[rows] = float(np.median(each))
        report.add(f"krr_dask, a pass over {rows:,} rows", megabytes=moved[rows], most_megabytes=float(each.max()))
    report.target("one task a thread: bytes for 4 times the rows", moved[80_000] / moved[20_000], most=6)
    report.target("four tasks a thread: bytes for twice the rows", moved[400_000] / moved[200_000], most=3)


def run_remotely(file, cut):
    """Run a job on the driver's host, and with ``cut`` take a worker's host off the network once CG has begun."""
    was_cut = False
    command = on("driver", krr_dask("run", file))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if cut and not was_cut and "iteration" in line:
                ip("hub", "link", "set", "to-b", "down")
                was_cut = True
    if process.returncode or cut != was_cut:
        raise RuntimeError(f"The run ended with status {process.returncode}: {line}")


def compare_with_local(report, table, model):
    """Fit on one machine, then on the three hosts, and then with one of them cut off."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.to_parquet(folder / "d.parquet")
        data = {"train": "d.parquet", "target": "y", "test_fraction": 0.2}
        measured(krr_dask("run", write_job(folder, "local", data, model)))
        expected = pd.read_parquet(folder / "local/predictions.parquet")
        with_s3(f"fs.mkdir('bucket'); fs.put({str(folder / 'd.parquet')!r}, 'bucket/d.parquet')")
        remote = {"storage_options": S3, "cluster": {"address": SCHEDULER, "workers": 2}}
        data["train"] = "s3://bucket/d.parquet"
        for label, cut in (("whole", False), ("one host cut off", True)):
            file = write_job(folder, "remote", data, model, output=f"s3://bucket/{cut}", **remote)
            started = time.perf_counter()
            run_remotely(file, cut)
            report.add(f"krr_dask, {label}", seconds=time.perf_counter() - started)
            with_s3(f"fs.get('bucket/{cut}/predictions.parquet', {str(folder / 'found.parquet')!r})")
            found = pd.read_parquet(folder / "found.parquet")
            difference = np.abs(found["prediction"] - expected["prediction"]).max() / expected["actual"].std()
            report.target(f"{label}: largest difference from the local fit", float(difference), most=2e-5)


@case
def three_hosts(report):
    """Three hosts sharing only S3, one cut off half-way; and the bytes moved in a pass."""
    with network():
        traffic(report)
        table = pd.read_parquet(datasets.path("kin40k.parquet")).head(20_000)
        compare_with_local(report, table, {"alpha": 0.01, "gamma": 0.15, "solver": "cg", "memory_limit": "600MB"})


@case
def map_hosts(report):
    """The same hosts with a map in regions."""
    with network():
        compare_with_local(report, map_table(200_000), IN_REGIONS)
