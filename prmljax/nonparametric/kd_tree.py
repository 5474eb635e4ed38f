"""Candidates for the nearest neighbours of concrete points in a few dimensions, by a k-d tree."""

import numpy as np

_MOST_FEATURES = 6
_LEAST_POINTS, _LEAST_QUERIES = 2048, 256  # with fewer, comparing every pair is as quick
_LEAST_DISTANCE = 1e-140  # whose square is a normal float64


def candidates(data: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray | None:
    """Return rising indices, (M, more than k), that hold each query's k nearest points.

    They do so however near ties are rounded. The result is None if a tree would not be quicker, or
    if too many points tie with some query's k-th.
    """
    (count, dim), widths = data.shape, (k + 2, 4 * k + 24)
    if dim > _MOST_FEATURES or count < max(_LEAST_POINTS, 16 * k) or len(queries) < _LEAST_QUERIES:
        return None
    if not np.isfinite(data).all():
        return None
    from scipy.spatial import KDTree  # whose import takes a third of a second

    tree = KDTree(data, leafsize=32, balanced_tree=False, compact_nodes=False)
    queries = np.where(np.isfinite(queries), queries, 0)  # a bad one's result is masked anyway
    margin = 1 + (dim + 4) * float(np.finfo(data.dtype).eps)
    for width in widths:
        distances, indices = tree.query(queries, width, workers=-1)
        last, kth = distances[:, -1], distances[:, k - 1]
        if ((last > np.maximum(margin * kth, _LEAST_DISTANCE)) & (last < np.inf)).all():
            return np.sort(indices.astype(np.int32))
    return None
