"""Writing a model as an ONNX file, or refusing it with the reason."""

from importlib.util import find_spec

from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._linalg.threads import serial_blas
from krr_dask._loss_traits import LOSSES
from krr_dask._model.model import Model
from krr_dask._runtime.context import full_disk_explained
from krr_dask._storage.manifest import Interface
from krr_dask.errors import InputError

#: Protocol Buffers, in which ONNX is written, end at 2 GiB.
_MOST_BYTES = 2**31 - (16 << 20)


def _require_size(size: float) -> None:
    if size > _MOST_BYTES:
        raise InputError(
            f"This model would take {size_text(size)} as ONNX, whose files end at 2.1 GB. It holds every row that the "
            "model has, once for each term of the kernel in each stage. Fit fewer rows, or with effort='fast' or "
            "solver='nystrom'; or serve it with load_model."
        )


def _require_known_loss(model: Model) -> None:
    loss = model.settings.make_loss()
    known = [traits.kind.prediction for traits in LOSSES.values()]
    if model.classes is None and type(loss).prediction not in known:
        raise InputError(
            f"ONNX cannot hold the prediction method of {type(loss).__name__}, which is Python code. Fit with a "
            "built-in loss, or serve this model with load_model."
        )


def export_model(model: Model, interface: Interface, file: Location, level: float | None) -> None:
    """Write the file, in place of any that is there, once it has been checked."""
    if find_spec("onnx") is None:
        raise InputError("Export needs the onnx package. Install it with: pip install 'krr-dask[onnx]'")
    from krr_dask._export import bases, checking, intervals, kernels, whole
    from krr_dask._export.columns import Columns

    if file.exists() and not file.is_file():
        raise InputError(f"{file} is a folder. Give the name of a file, such as model.onnx.")
    kernels.require_exportable(model.kernel)
    _require_known_loss(model)
    _require_size(bases.expected_bytes(model))
    columns = Columns.of(interface, model.features)
    for column in columns.coding.columns:
        if column.name in whole.OUTPUTS or not column.name:
            raise InputError(f"ONNX cannot have an input called {column.name!r}. Rename that column, and fit again.")
    with serial_blas():
        widths = intervals.half_widths(model, interface, level)
        graph = whole.onnx_graph(model, interface, columns, widths)
        _require_size(graph.size)
        content = graph.serialized()
        checking.check(content, model, columns, widths)
    with full_disk_explained(), file.named_in_errors():
        file.write(content, durable=True)
