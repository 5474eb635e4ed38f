"""Cholesky factors and triangular solves for batches of matrices.

Up to `_UNROLLED` rows, each entry is its own array over the batch, so the work is a few fused
elementwise kernels instead of one LAPACK call for each matrix. Larger ones go to the library.
A factor is lower triangular, and what lies above its diagonal is never read.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.kernels import broadcasting, jit
from prmljax.kernels.platforms import scan
from prmljax.numerics.elementary import divide, epsilon, nan_unless, share, trailing

_UNROLLED = 5
_UNROLLED_ROWS = 10
_PIVOTED = 32
_SHORT_ROW = 256


def matmul(a: Array, b: Array) -> Array:
    """Return a @ b, at the highest precision."""
    if a.shape[-1] > _UNROLLED or a.shape[-1] == 0:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    products = (lax.index_in_dim(a, k, -1) * lax.index_in_dim(b, k, -2) for k in range(a.shape[-1]))
    return reduce(operator.add, products)


def matvec(a: Array, x: Array) -> Array:
    if a.shape[-1] > _UNROLLED:
        return jnp.einsum("...j,...ij->...i", x, a, precision=lax.Precision.HIGHEST)
    return matmul(a, x[..., None])[..., 0]


def outer(x: Array, y: Array | None = None) -> Array:
    return x[..., :, None] * (x if y is None else y)[..., None, :]


def symmetric(a: Array) -> Array:
    return (a + a.mT) / 2


def gram(factor: Array) -> Array:
    """Return L Lᵀ, exactly symmetric."""
    return symmetric(matmul(jnp.tril(factor), jnp.tril(factor).mT))


def from_triangle(entries: Array, size: int) -> Array:
    """Return the symmetric matrix that has this lower triangle, by rows."""
    column, row = np.sort(np.indices((size, size)), 0)
    return entries[..., row * (row + 1) // 2 + column]


def diagonal(a: Array) -> Array:
    """Return the diagonals of (..., M, N) by a slice, which unlike a gather needs no kernel."""
    *batch, rows, columns = a.shape
    flat = a.reshape(*batch, rows * columns)
    return lax.slice_in_dim(flat, 0, min(rows, columns) * columns, columns + 1, -1)


def stored_diagonal(a: Array) -> Array:
    """Return `diagonal(a)` by a gather, for a matrix that is costly to compute, such as a scatter.

    XLA would fuse a slice, and repeat the work behind it for each reader: up to 40 times as much.
    """
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def sum_last(x: Array) -> Array:
    """Return the sum over the last axis, unrolled if that is short."""
    if not 0 < x.shape[-1] <= _UNROLLED:
        return x.sum(-1)
    return reduce(operator.add, jnp.unstack(x, axis=-1))


def square_norm(x: Array) -> Array:
    return sum_last(x * x)


def whitened_square_norm(root: Array, entry: Callable[[int | slice], Array]) -> Array:
    """Return |root x|², for a lower triangular root, where `entry(j)` computes x[..., j].

    A short x is never stored. Without the barrier, XLA would repeat the whole sum in each kernel
    that reads it.
    """
    size = root.shape[-1]
    if size > _UNROLLED_ROWS:
        return square_norm(matvec(root, entry(slice(None))))
    x = list(map(entry, range(size)))
    mixed = (sum(root[..., i, j] * x[j] for j in range(i + 1)) for i in range(size))
    return lax.optimization_barrier(reduce(operator.add, map(jnp.square, mixed)))


def square_distances(root: Array, centres: Array, x: Array) -> Array:
    """Return |rootₖ (xₙ − centreₖ)|² as (K, N), for K lower triangular roots and N rows.

    With the rows last, a CPU vectorises every step. Without the barrier, XLA would repeat the
    transpose for each centre.
    """
    size, columns = x.shape[1], lax.optimization_barrier(x.T.ravel()).reshape(x.T.shape)
    if size > _UNROLLED_ROWS:
        return jnp.square(matmul(root, columns - centres[:, :, None])).sum(1)
    return whitened_square_norm(root[:, None], lambda j: columns[j] - centres[:, j, None])


def all_entries(test: Callable[..., Array], a: Array) -> Array:
    """Return whether `test(aᵢⱼ, aⱼᵢ, aᵢᵢ, aⱼⱼ, i == j)` holds throughout the lower triangle."""
    size = a.shape[-1]
    if size > _UNROLLED:
        own = diagonal(a)
        holds = test(a, a.mT, own[..., None], own[..., None, :], np.eye(size, dtype=bool))
        return (holds | ~np.tri(size, dtype=bool)).all((-2, -1))
    pairs = zip(*np.tril_indices(size), strict=True)
    each = (test(a[..., i, j], a[..., j, i], a[..., i, i], a[..., j, j], i == j) for i, j in pairs)
    return reduce(operator.and_, each)


def below_diagonal_norm(a: Array) -> Array:
    """Return the sum of squares of the entries under the diagonal."""
    return (jnp.tril(a, -1) ** 2).sum((-2, -1))


@jit
def half_log_det(factor: Array) -> Array:
    """Return ln det L, which is ½ ln det L Lᵀ."""
    if factor.shape[-1] > _UNROLLED:
        return jnp.log(diagonal(factor)).sum(-1)
    first, *rest = (jnp.log(factor[..., i, i]) for i in range(factor.shape[-1]))
    return sum(rest, first)


def has_full_rank(factor: Array) -> Array:
    """Return whether every pivot of a computed factor is clear of the rounding of its row."""
    rounding = 4 * factor.shape[-1] * epsilon(factor) * square_norm(jnp.tril(factor))
    return (diagonal(factor) ** 2 > rounding).all(-1)


def identity_like(a: Array) -> Array:
    return jnp.eye(a.shape[-1], dtype=a.dtype)


@jit
def cholesky(a: Array, ok: Array | bool = True) -> Array:
    """Return the factor of the symmetric part of `a`; NaN unless that is definite and `ok`."""
    size = a.shape[-1]
    if size > _UNROLLED:
        return jnp.linalg.cholesky(nan_unless(trailing(jnp.asarray(ok), 2), a))
    rows: list[list[Array]] = []
    for i in range(size):
        row: list[Array] = []
        rows.append(row)
        for j in range(i + 1):
            rest = (a[..., i, j] + a[..., j, i]) / 2 - sum(row[k] * rows[j][k] for k in range(j))
            if j < i:
                row.append(divide(rest, rows[j][j]))
            else:
                row.append(jnp.sqrt(nan_unless(ok & (rest > 0), rest)))
    zero = jnp.zeros_like(a[..., 0, 0])
    entries = [entry for row in rows for entry in row + [zero] * (size - len(row))]
    return jnp.stack(entries, -1).reshape(a.shape)


def _solve_large(factor: Array, x: Array, transpose: bool) -> Array:
    """Solve by the library. Vectors that share a factor become one right-hand side."""
    size, batch = x.shape[-1], np.broadcast_shapes(factor.shape[:-2], x.shape[:-1])
    if math.prod(batch) > 8 * size * math.prod(factor.shape[:-2]):  # a product is then faster
        return matvec(invert(factor).mT if transpose else invert(factor), x)
    own = (1,) * (len(batch) - factor.ndim + 2) + factor.shape[:-2]
    shared = [axis for axis, length in enumerate(own) if length == 1]
    last = range(len(batch) - len(shared), len(batch))
    x = jnp.moveaxis(jnp.broadcast_to(x, (*batch, size)), shared, last)
    count = math.prod(own)
    solved = lax.linalg.triangular_solve(
        factor.reshape(count, size, size),
        x.reshape(count, math.prod(batch[axis] for axis in shared), size).mT,
        left_side=True,
        lower=True,
        transpose_a=transpose,
    )
    return jnp.moveaxis(solved.mT.reshape(x.shape), last, shared)


@jit(static_argnames="transpose")
def solve(factor: Array, x: Array, transpose: bool = False) -> Array:
    """Return L⁻¹x, or L⁻ᵀx, for vectors x."""
    size = x.shape[-1]
    if size > _UNROLLED:
        return _solve_large(factor, x, transpose)
    matrix, found = factor.mT if transpose else factor, dict[int, Array]()
    for i in reversed(range(size)) if transpose else range(size):
        rest = x[..., i] - sum(matrix[..., i, j] * value for j, value in found.items())
        found[i] = divide(rest, matrix[..., i, i])
    return jnp.stack([found[i] for i in range(size)], -1)


def solve_matrix(factor: Array, b: Array, transpose: bool = False) -> Array:
    """Return L⁻¹B, or L⁻ᵀB."""
    return solve(factor[..., None, :, :], b.mT, transpose).mT


def solve_gram(factor: Array, x: Array) -> Array:
    """Return (L Lᵀ)⁻¹x."""
    return solve(factor, solve(factor, x), transpose=True)


def invert(factor: Array) -> Array:
    """Return L⁻¹."""
    return solve_matrix(factor, identity_like(factor))


def inverse_gram(factor: Array) -> Array:
    """Return (L Lᵀ)⁻¹, exactly symmetric."""
    inverse = invert(factor)
    return symmetric(matmul(inverse.mT, inverse))


def cholesky_of_inverse(a: Array, ok: Array | bool = True) -> Array:
    """Return the factor of a⁻¹, by factoring `a` from its last row up, so a⁻¹ is not formed."""
    return jnp.flip(invert(cholesky(jnp.flip(a, (-2, -1)), ok)).mT, (-2, -1))


@jax.custom_jvp
def _by_reflections(a: Array) -> tuple[Array, Array]:
    """Return L and Q with A = L Q. JAX's own derivative multiplies at the default precision."""
    q, r = jnp.linalg.qr(a.mT)
    signs = jnp.sign(diagonal(r))
    return r.mT * signs[..., None, :], q.mT * signs[..., None]


@_by_reflections.defjvp
@broadcasting
def _by_reflections_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    factor, basis = _by_reflections(*primals)
    whitened = solve_matrix(factor, tangents[0])
    inner = matmul(whitened, basis.mT)
    lower = jnp.tril(inner) + jnp.tril(inner.mT, -1)
    return (factor, basis), (matmul(factor, lower), whitened - matmul(lower, basis))


def by_pivoted_reflections(a: Array) -> Array:
    """Return `triangularize(a)`, by Householder's reflections onto each row's largest entry.

    The error in each column of A is then relative to that column's own size (Powell and Reid 1969).
    So a small variance survives beside one that is 1e20 times larger, as in a vague prior.
    """
    size, width = a.shape[-2:]
    rows, columns = (jnp.arange(n, dtype=jnp.int32) for n in (size, width))

    def reflect(rest: Array, i: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rest, i, -2, keepdims=False)
        unit = lax.stop_gradient(abs(row).max(-1, keepdims=True))  # the squares may overflow
        is_pivot = columns == jnp.where(abs(row) == unit, columns, 0).max(-1, keepdims=True)
        row /= unit
        length = trailing(jnp.sqrt(square_norm(row)), 1)
        pivot = jnp.where(is_pivot, row, 0).sum(-1, keepdims=True)
        # A matrix product adds its terms one after another, and drifts over a long row.
        along = matvec(rest, row) if width <= _SHORT_ROW else (rest * row[..., None, :]).sum(-1)
        column, held = along / length, jnp.where(is_pivot[..., None, :], rest, 0)
        pull = (column + jnp.sign(pivot) * held.sum(-1)) / (length + abs(pivot))
        done = is_pivot[..., None, :] | (rows == i)[:, None]
        return jnp.where(done, 0, rest - outer(pull, row)), column

    return jnp.moveaxis(scan(reflect, a, rows, _UNROLLED)[1], 0, -1)


@jit
def triangularize(a: Array) -> Array:
    """Return the factor of A Aᵀ, for a wide or square A, without forming that product."""
    if a.shape[-2] <= _PIVOTED:
        return by_pivoted_reflections(a)
    # LAPACK does not pivot, but the largest columns first do nearly as well (Cox and Higham 1998).
    order = jnp.argsort(-abs(lax.stop_gradient(a)).max(-2, keepdims=True), -1)
    return _by_reflections(jnp.take_along_axis(a, order, -1))[0]


def inverse_factor(factor: Array) -> Array:
    """Return the factor of (L Lᵀ)⁻¹."""
    return triangularize(invert(factor).mT)


def whiten_matrix(factor: Array, a: Array) -> Array:
    """Return L⁻¹ A L⁻ᵀ, for a symmetric A."""
    return solve_matrix(factor, solve_matrix(factor, a).mT)


def joint_root(signal: Array, noise: Array, own: Array) -> Array:
    """Return the matrix that takes (z, z′) to (y, x), as in `condition_factors`."""
    return jnp.block([[signal, noise], [own, jnp.zeros_like(signal.mT)]])


def condition_factors(signal: Array, noise: Array, own: Array) -> tuple[Array, Array, Array]:
    """Return the factor S of y, the matrix from S⁻¹y to E[x | y], and the factor of x given y.

    Here x = own × z and y = signal × z + noise × z′, with z and z′ standard Gaussians.
    """
    k = noise.shape[-1]
    joint = triangularize(joint_root(signal, noise, own))
    return joint[..., :k, :k], joint[..., k:, :k], joint[..., k:, k:]


def cholesky_with_outer(a: Array, v: Array, weight: Array | float) -> tuple[Array, Array]:
    """Return the factor of a + weight × vvᵀ, and whether it has full rank.

    It is the rank-one update of Gill, Golub, Murray and Saunders (1974), so a long v does not round
    `a` away.
    """
    own, added = diagonal(a), jnp.asarray(weight, a.dtype)[..., None] * v * v
    ratio = lax.stop_gradient(jnp.where(own > 0, share(added, own), 0).max(-1))
    inside = weight / jnp.maximum(ratio, 1)  # as much as does not swamp `a`, which may be singular
    factor = cholesky(a + trailing(inside, 2) * outer(v))
    p, rest = solve(factor, v), (weight - inside)[..., None]
    size, squares = p.shape[-1], rest * p * p
    before = 1 + matvec(jnp.tri(size, k=-1, dtype=p.dtype), squares)
    old, new = jnp.sqrt(before), jnp.sqrt(before + squares)
    below = jnp.tril(outer(p, rest * divide(divide(p, old), new)), -1)
    update = below + divide(new, old)[..., None] * identity_like(below)
    return matmul(factor, update), has_full_rank(factor)
