"""How many Chebyshev nodes each box of a tree needs for some accuracy, and how far off its partners must lie."""

import math

import numpy as np

from krr_dask._space.chebyshev import MOST_NODES, ChebyshevGrids, proxy_counts
from krr_dask._space.kdtree import WIDEST, KDTree, half_sides

#: Proxies serve across a gap of this many of their box's longest half sides.
_APART = 1.9
#: A box of so few points is not worth splitting or replacing.
FEWEST = 40
#: The factor on the digits that makes up for the nodes that are not proxies.
_FOR_THINNING = 1.05


def choose_grids(tree: KDTree, digits: float, roughness: float) -> ChebyshevGrids:
    """Choose grids that leave errors of about ``10 ** -digits`` of the kernel's largest value.

    Two things set their order: the kink where points meet, which lies one gap away, and the kernel's width.
    The kink's share of the kernel falls as a power of the box's size, so the many small boxes need few proxies.
    """
    sides = half_sides(tree)
    counts = tree.stops - tree.starts
    wanted = digits * math.log(10) * (_FOR_THINNING if sides.shape[1] > 1 else 1)
    size = sides.max(axis=1, keepdims=True)
    gaussian = roughness == np.inf
    with np.errstate(all="ignore"):
        orders = wanted / np.log((2 if gaussian else 2 * _APART) + 3 / sides)
        if not gaussian:
            kink = np.maximum(wanted + roughness * np.log(np.minimum(size, 1)), 0.45 * wanted)
            orders = np.fmax(orders, kink / np.arcsinh(_APART * size / sides))
        # Far from zero, a thin box holds few numbers that differ.
        distinct = 1 + np.sqrt((tree.highs - tree.lows) / np.spacing(np.maximum(-tree.lows, tree.highs)) / 8)
    padded = np.ones((len(sides), 3), np.int32)
    size = size[:, 0]
    padded[:, 3 - sides.shape[1] :] = np.clip(np.fmin(np.ceil(orders), distinct), 1, MOST_NODES)
    nodes = proxy_counts(padded)
    nodes[(counts <= np.maximum(nodes, FEWEST)) | (size > WIDEST)] = 0
    needs_gap_above = 1 if gaussian else 0  # a Gaussian has no kink, so a small box needs no gap at all
    needs = np.where((nodes > 0) & (size > needs_gap_above), _APART * size, 0)
    needs[size > WIDEST] = np.inf
    ends = len(tree.points) + np.cumsum(nodes)
    return ChebyshevGrids(padded, nodes, np.where(nodes > 0, ends - nodes, -1), needs, int(ends[-1]))
