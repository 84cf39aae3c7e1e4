"""What Newton's method computes on each block of rows, once a solver has filled in ``f``."""

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._types import Array, State
from krr_dask.losses import Loss


def robust_spread(y: Array, w: Array) -> float:
    """Return the weighted median distance from the median, among the targets that differ from it."""
    if not w.any():
        return 1.0
    distances = np.abs(y - np.quantile(y, 0.5, weights=w, method="inverted_cdf"))
    differs = (distances > 0) & (w > 0)
    return (
        float(np.quantile(distances[differs], 0.5, weights=w[differs], method="inverted_cdf")) if differs.any() else 1.0
    )


def tamed(block: Block, smooth: Loss, reach: float) -> Block:
    """Return the block with far targets pulled in, wherever the loss is linear in between.

    That only takes a constant off the objective; left in, one wild value would make any gap look small.
    """
    assert block.f is not None
    f = block.f[:, :1]
    near = np.clip(block.y, f - reach, f + reach)
    return block.replace(y=np.where(smooth.gradient(f, near) == smooth.gradient(f, block.y), near, block.y))


def measure(block: Block, loss: Loss, width: float) -> State:
    """Return the block's weighted sums at ``f``.

    ``value`` is the loss, and ``slack`` the part of the duality gap that is due to smoothing it. ``pull`` is the
    absolute slope, and ``curvature`` the second derivative, both of the smoothed loss.
    """
    assert block.f is not None
    f = block.f[:, 0]
    y = block.y[:, 0]
    smooth = loss.smoothed(width)
    value = block.w @ loss.value(f, y)
    slope = smooth.gradient(f, y)
    slack = 0.0 if smooth is loss else value - block.w @ (smooth.value(f, y) + width * slope**2 / 2)
    return {
        "weight": block.w.sum(),
        "value": value,
        "slack": slack,
        "pull": block.w @ np.abs(slope),
        "curvature": block.w @ smooth.curvature(f, y),
    }


def steepness(block: Block, loss: Loss, spread: float) -> State:
    """Return the block's weight, and the weighted sum of the loss's mean slope far from the targets."""
    y = block.y[:, 0]
    far = 10 * spread
    return {"weight": block.w.sum(), "rise": block.w @ (loss.value(y + far, y) + loss.value(y - far, y)) / (2 * far)}


def dual_point(block: Block, smooth: Loss, flat: float) -> Block:
    """Set dual variables from the loss's slopes, which are always feasible. ``f`` gains the values they are taken at.

    Where the model has a multiplier for each row, the values move to where the slope matches it, so
    that the gap does not magnify rounding errors by one over the penalty.
    """
    assert block.f is not None
    at = block.f
    w = block.w[:, None]
    if block.linear is not None:
        curvature = smooth.curvature(at, block.y)
        mismatch = 2 * block.linear + w * smooth.gradient(at, block.y)
        at = at - np.divide(mismatch, w * curvature, out=np.zeros_like(at), where=(curvature > flat) & (w > 0))
    return block.replace(f=np.hstack([block.f, at]), linear=-w * smooth.gradient(at, block.y) / 2)


def slack(block: Block, loss: Loss, width: float) -> State:
    """Return the Fenchel-Young slack at the dual point. The envelope's conjugate is the loss's plus width u^2 / 2."""
    assert block.f is not None
    f, at = block.f.T
    y = block.y[:, 0]
    smooth = loss.smoothed(width)
    slope = smooth.gradient(at, y)
    slack = loss.value(f, y) - smooth.value(at, y) + slope * (at - f)
    if smooth is not loss:
        slack -= width * slope**2 / 2
    return {"slack": block.w @ slack, "slope": block.w @ slope}


def quadratic_model(block: Block, smooth: Loss, sharpen: float, damping: float, flat: float) -> Block:
    """Return the block as rows of the ridge problem that is the loss's second-order model at ``f``.

    Rows whose curvature is at most ``flat`` enter by their slope alone. ``sharpen`` narrows an envelope while keeping
    the rows that are on its curved part there.
    """
    assert block.f is not None
    f = block.f[:, :1]
    slope = smooth.gradient(f, block.y)
    curvature = smooth.curvature(f, block.y) + damping
    curved = curvature > flat
    return block.replace(
        y=f - np.divide(slope, curvature, out=np.zeros_like(f), where=curved),
        w=block.w * sharpen * (curvature * curved)[:, 0] / 2,
        linear=-block.w[:, None] * slope * ~curved / 2,
    )


def constant_values(block: Block, values: Array) -> Block:
    return block.replace(f=np.broadcast_to(values, (len(block), len(values))))


def moved(block: Block, length: float) -> Block:
    """Return the block after a step of this length, where ``f`` holds the values and then the direction."""
    assert block.f is not None
    return block.replace(f=block.f[:, :1] + length * block.f[:, 1:])
