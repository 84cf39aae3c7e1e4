"""File formats by their suffix: those that are read, and those that are known not to be."""

from fsspec.utils import infer_compression

from krr_dask._data.location import Location
from krr_dask.errors import InputError

TEXT = ("csv", "tsv", "txt", "tab", "dat")
NETCDF = ("nc", "nc4", "cdf", "netcdf")


def _by_suffix(formats: dict[str, str]) -> dict[str, str]:
    return {suffix: name for name, suffixes in formats.items() for suffix in suffixes.split()}


#: The suffixes that count as data in any folder.
FOLDER_KINDS = _by_suffix({"text": "csv tsv", "npy": "npy", "npz": "npz", "parquet": "parquet pq parq"})
#: The further suffixes here count only in a folder that has none of those above, beside which they are by-products.
KINDS = FOLDER_KINDS | _by_suffix(
    {"libsvm": "svm libsvm svmlight", "hdf5": "h5 hdf5 hdf he5", "arrow": "feather ftr arrow arrows ipc"}
)
#: NetCDF counts only in a folder that has no other data.
ALL_KINDS = KINDS | dict.fromkeys(NETCDF, "netcdf")
#: These formats are never read, though some would pass for delimited text.
FOREIGN = _by_suffix(
    {
        "a spreadsheet": "xls xlsx xlsm xlsb ods",
        "JSON": "json geojson",
        "JSON lines": "jsonl ndjson",
        "ARFF": "arff",
        "Matrix Market": "mtx",
        "XML or HTML": "xml html htm kml",
        "a pickle": "pkl pickle",
    }
)
#: An error names these formats only if the file is not delimited text, which some programs save under these suffixes.
LIKELY_FOREIGN = _by_suffix(
    {
        "MATLAB": "mat",
        "AnnData": "h5ad",
        "GRIB": "grib grib2 grb grb2",
        "ORC": "orc",
        "Avro": "avro",
        "an archive, to be unpacked first": "tar tgz tbz2 txz 7z rar zarr",
        "a database": "db sqlite sqlite3 duckdb mdb accdb dbf gpkg",
        "R data": "rds rda rdata",
        "Stata, SAS or SPSS data": "dta sas7bdat xpt sav zsav",
        "saved Python objects": "joblib pt pth",
        "an image or a map": "tif tiff png jpg jpeg fits shp",
        "a document": "pdf doc docx numbers",
    }
)


def suffix_of(location: Location) -> str:
    """Return a file's suffix in lower case, ignoring that of any compression: ``csv`` for ``a.CSV.gz``."""
    name = location.name.lower()
    return (name.rpartition(".")[0] if infer_compression(name) else name).rpartition(".")[2]


def zarr_marker(location: Location) -> Location | None:
    """Return the metadata file that marks a folder as a Zarr store, or None if it has none."""
    return next((location / name for name in ("zarr.json", ".zgroup", ".zarray") if (location / name).exists()), None)


def is_zarr(location: Location) -> bool:
    return zarr_marker(location) is not None


def unread_format(location: Location, name: str) -> InputError:
    return InputError(
        f"Cannot read {location}, which is {name}. Save it as CSV or Parquet; TSV, LIBSVM, Arrow, .npy, "
        ".npz, HDF5, Zarr and NetCDF are read too."
    )
