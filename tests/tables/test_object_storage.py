"""Files on S3 are fetched about once, and a failed request is not taken for a change. The server is moto's."""

import io
import threading

import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
import xarray as xr
import zarr
from fsspec.spec import AbstractBufferedFile

from krr_dask._data import remote
from krr_dask._data.location import Location
from krr_dask._tables import array_group, binary, grid
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.table import Table


class MeteredServer:
    """Moto's S3 on loopback. It counts the bytes that it sends, and can refuse requests."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self._application = create_backend_app("s3")
        self.sent = self.refusals = 0
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{self.http.server_port}"}
        self.bucket = Location.of("s3://tables", options | {"client_kwargs": {"region_name": "eu-west-1"}})
        self._lock = threading.Lock()

    def _answer(self, request, start_response):
        with self._lock:
            if self.refusals:
                self.refusals -= 1
                start_response("403 Forbidden", [("Content-Length", "0")])
                return []
            body = b"".join(self._application(request, start_response))
            if request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]:
                self.sent += len(body)
            return [body]

    def upload(self, path):
        """Returns the copy's location and size."""
        files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
        for file in files:
            (self.bucket / file.relative_to(path.parent).as_posix()).write(file.read_bytes())
        return self.bucket / path.name, sum(file.stat().st_size for file in files)


@pytest.fixture(scope="module")
def server():
    server = MeteredServer()
    thread = threading.Thread(target=server.http.serve_forever)
    thread.start()
    server.bucket.fs.mkdir("tables")
    yield server
    server.http.shutdown()
    thread.join()


def save_hdf5(frame, path, **options):
    with h5py.File(path, "w") as file:
        for name in frame:
            file.create_dataset(name, data=frame[name], **options)


def save_grid(frame, path):
    """Each chunk holds every time, as in a store that is laid out for time series."""
    cube = frame.to_numpy().reshape(10, -1, frame.shape[1])
    axes = dict(zip(("time", "y", "x"), map(np.arange, cube.shape), strict=True))
    layout = {"value": {"chunks": (10, cube.shape[1], 2)}}
    xr.Dataset({"value": (tuple(axes), cube)}, axes).to_zarr(path, encoding=layout, consolidated=False)


SAVERS = {
    "a.parquet": lambda frame, path: frame.to_parquet(path, data_page_size=20_000, use_dictionary=False),
    "a.feather": lambda frame, path: pyarrow.feather.write_feather(frame, path, chunksize=len(frame) // 3),
    "plain.h5": save_hdf5,
    "chunked.h5": lambda frame, path: save_hdf5(frame, path, chunks=(5000,), compression="lzf"),
    "rows.npy": lambda frame, path: np.save(path, np.ascontiguousarray(frame)),
    "columns.npy": lambda frame, path: np.save(path, np.asfortranarray(frame)),
    "a.npz": lambda frame, path: np.savez(path, **frame),
    "packed.npz": lambda frame, path: np.savez_compressed(path, **frame),
    "a.csv": lambda frame, path: frame.round(4).to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: frame[:3000].to_csv(path, index=False),
    "a.zarr": lambda frame, path: zarr.create_array(path, data=frame.to_numpy(), chunks=(15000, 2)),
    "grid.zarr": save_grid,
}


def read_whole(table):
    columns = {name: [] for name in table.header.names}
    for batch, _ in table.batches(list(columns)):
        for name, values in batch.columns.items():
            columns[name].append(values.to_numpy(zero_copy_only=False) if isinstance(values, pa.Array) else values)
    return {name: np.concatenate(pieces) for name, pieces in columns.items()}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(SAVERS)))
@pytest.mark.slow
def test_one_pass_fetches_about_the_size_of_the_file(server, tmp_path, monkeypatch, seed, name):
    for module in (array_group, binary, grid):
        monkeypatch.setattr(module, "BLOCK_BYTES", 400_000)
    random = np.random.default_rng(seed)
    shape = 10 * random.integers(2000, 3000), random.integers(4, 7)
    SAVERS[name](pd.DataFrame(random.normal(size=shape)).add_prefix("c"), tmp_path / name)
    location, size = server.upload(tmp_path / name)
    # s3fs reads 50 MB ahead, which would hold all of so small a file.
    table = Table(Location(location.url, location.options | {"default_block_size": size // 2}), [], Dialect())
    server.sent = 0
    found = read_whole(table)
    assert 0.9 * size < server.sent < 1.25 * size
    np.testing.assert_equal(found, read_whole(Table(Location.of(tmp_path / name), [], Dialect())))


def test_opening_a_file_fetches_little_of_it(server, tmp_path):
    np.save(tmp_path / "large.npy", np.zeros((100_000, 2)))
    location, size = server.upload(tmp_path / "large.npy")
    server.sent = 0
    Table(location, [], Dialect())
    assert server.sent < size / 10


def test_a_request_that_fails_is_tried_again_and_then_named(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0, 0))
    np.save(tmp_path / "small.npy", np.eye(3))
    table = Table(server.upload(tmp_path / "small.npy")[0], [], Dialect())
    server.refusals = 1
    table.require_unchanged()
    server.refusals = 1
    np.testing.assert_array_equal(read_whole(table)["X"], np.eye(3))
    server.refusals = 3
    with pytest.raises(PermissionError, match=r"a request to the store failed 3 times \(Forbidden\).*small.npy"):
        table.require_unchanged()


def counted_file(content):
    """A file that reads ahead, and the list of the sizes of its requests."""
    requests, memory = [], fsspec.filesystem("memory")

    class Counted(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            requests.append(end - start)
            return content[start:end]

    return remote.ReadAheadFile(Counted(memory, "a", cache_type="none", size=len(content)), "a"), requests


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_reading_gives_the_right_bytes_and_wastes_few(seed):
    random = np.random.default_rng(seed)
    content = random.bytes(2_000_000)
    (file, requests), reference, read = counted_file(content), io.BytesIO(content), 0
    for _ in range(500):
        if random.random() < 0.5:
            position = int(random.integers(len(content) + 10))
            assert file.seek(position) == reference.seek(position)
        method, size = random.choice(["read", "readline"]), int(10 ** random.uniform(0, 5))
        piece = getattr(file, method)(size)
        assert piece == getattr(reference, method)(size)
        read += len(piece)
    assert sum(requests) <= 1.125 * read + (32 << 10)


def test_small_reads_in_order_share_requests():
    file, requests = counted_file(bytes(20_000_000))
    while file.read(8192):
        pass
    assert sum(requests) == 20_000_000
    assert len(requests) < 40
