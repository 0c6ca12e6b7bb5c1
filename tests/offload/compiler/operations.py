"""Functions that between them use each rule, of one float32 matrix of any size from 9 by 9."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AT = np.array([3, -1, 8, 500, 3, -200, 0], np.int32)


def integers(a):
    """With many ties."""
    return jnp.round(jnp.sin(a * 7) * 4).astype(np.int32)


def rough(a):
    """With ties, infinities and NaNs."""
    a = integers(a).astype(np.float32)
    return (
        jnp.where(a == -4, -np.inf, a).at[2, 5].set(np.nan).at[7, 5].set(np.nan).at[1].set(-np.inf)
    )


def start(a):
    """An index that only a run can know."""
    return jnp.argmax(lax.stop_gradient(a[0, :5]))


def matrices(a):
    """Positive definite, of 3 by 3, one for each row."""
    x = jnp.sin(a[:, :9]).reshape(-1, 3, 3)
    return x @ x.mT + 3 * jnp.eye(3)[None]


def convolved(a, size=(3, 3), strides=(1, 1), padding="SAME", channels=2, **options):
    image = jnp.stack([jnp.sin(a + n) for n in range(channels)])[None]
    shape = (channels, channels // options.get("feature_group_count", 1), *size)
    kernel = jnp.cos(jnp.arange(np.prod(shape), dtype=a.dtype)).reshape(shape)

    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, strides, padding, **options)

    found, pull_back = jax.vjp(convolve, image, kernel)
    return found, pull_back(jnp.sin(found))


def pooled(a, combine, first, size=(3, 2), strides=(2, 1), padding="SAME"):
    def pool(a):
        return lax.reduce_window(a, first, combine, size, strides, padding)

    found, pull_back = jax.vjp(pool, a)
    return found, pull_back(jnp.sin(found)), jax.jvp(pool, (a,), (jnp.cos(a),))[1]


def gathered(a, mode):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0,))
    return lax.gather(a, AT[:, None], numbers, (3, a.shape[1] - 2), mode=mode, fill_value=7.0)


def scattered(a, mode):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    corners = np.stack([AT, AT[::-1]], 1)
    return lax.scatter_add(
        a, corners, jnp.stack([a[:3, :2] + n for n in range(7)]), numbers, mode=mode
    )


def one_window(a):
    """Inside the array, and partly outside."""
    gather, scatter = (
        lax.GatherDimensionNumbers((0, 1), (), (0,)),
        lax.ScatterDimensionNumbers((0, 1), (), (0,)),
    )
    found = []
    for index, mode in ((start(a), "fill"), (start(a) + 5, "fill"), (start(a) - 7, "clip")):
        part = lax.gather(
            a, index[None], gather, (len(a) - 4, a.shape[1]), mode=mode, fill_value=7.0
        )
        found += [part, lax.scatter_add(a, index[None], jnp.sin(a[4:]), scatter, mode=mode)]
    return found


def ragged(a):
    sizes = np.array([2, 0, len(a) - 5, 1], np.int32)
    experts = jnp.stack([jnp.sin(a[:5].T + n) for n in range(4)])
    found, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), a, experts)
    return found, pull_back(jnp.sin(found))


def keys(a):
    return jax.random.split(jax.random.key(start(a)), len(a))


def recurrent(a, reverse=False):
    def step(h, row):
        return (h := jnp.tanh(h + row)), (h * 2, h.sum())

    return lax.scan(step, a[0], a, reverse=reverse)


def collatz(row):
    """Under `vmap`, the examples stop at different steps."""

    def step(state):
        return state[0] + 1, state[1] / 2 + jnp.arange(len(row)) / 1e3

    return lax.while_loop(lambda state: jnp.abs(state[1][0]) > 0.05, step, (0, row))


def noisy_walk(key, row):
    def step(n, x):
        return x / 2 + jax.random.uniform(jax.random.fold_in(key, n), x.shape)

    return lax.fori_loop(0, 3, step, row)


def numbered_rows(a):
    """No `vmap` made this loop, and its body asks for the number of each row."""

    def step(n, x):
        noise = jax.random.uniform(jax.random.key(n), x.shape)
        return jnp.sin(x) + lax.broadcasted_iota(x.dtype, x.shape, 0) / 9 + noise

    return lax.fori_loop(0, 2, step, a)


def both_axes(function):
    return lambda a: (function(a, 0), function(a, 1))


OPERATIONS = {
    "products": lambda a: (a @ a.T, a[:, :3].T @ a, jnp.einsum("ij,ij->i", a, jnp.sin(a))),
    "product of booleans": lambda a: (a > 0.1) @ (a.T > 0.2),
    "ragged product": ragged,
    "sums": lambda a: (a.sum(0), a.sum(), (1 + a / 50).prod(1), integers(a).sum(1)),
    "extremes": lambda a: (a.max(), rough(a).min(0), rough(a).max(1)),
    "logic": lambda a: ((a > 0).any(1), (a > -0.2).all(0), lax.reduce_xor(integers(a), [0])),
    "custom reduction": lambda a: lax.reduce(
        (a, integers(a)),
        (np.float32(0), np.int32(-9)),
        lambda x, y: (x[0] + y[0], lax.max(x[1], y[1])),
        [0],
    ),
    "argmax": lambda a: (
        rough(a).argmax(0),
        rough(a).argmin(1),
        integers(a).argmax(),
        (a > 0.2).argmax(0),
    ),
    "top_k": lambda a: (lax.top_k(rough(a), 3), lax.top_k(integers(a).ravel(), 8)),
    "cumulative sums": lambda a: (jnp.cumsum(a, 0), lax.cumsum(integers(a), 1, reverse=True)),
    "other cumulations": lambda a: (
        lax.cummax(a, 0, reverse=True),
        lax.cummin(rough(a), 1),
        lax.cumprod(1 + a / 50, 0),
        lax.cumlogsumexp(a, 1),
    ),
    "sorts": lambda a: (jnp.sort(a, 1), jnp.argsort(integers(a), 0), lax.approx_max_k(a, 2)[0]),
    "softmax": both_axes(jax.nn.softmax),
    "nonzero": lambda a: jnp.nonzero(integers(a) == 3, size=40, fill_value=-1),
    "bincount": lambda a: jnp.bincount(jnp.abs(integers(a)).ravel(), a.ravel(), length=4),
    "iota": lambda a: (jnp.tril(a), a + jnp.arange(a.size, dtype=a.dtype).reshape(a.shape)),
    "reshapes": lambda a: (
        a.ravel() + 1,
        a.reshape(a.shape[::-1]) + 1,
        lax.reshape(a, a.shape, (1, 0)) + 1,
    ),
    "casts": lambda a: (lax.bitcast_convert_type(a, jnp.uint16), a.astype(jnp.float16).max(1)),
    "tile and reverse": lambda a: (jnp.tile(a, (2, 3)), a[::-1], jnp.flip(a)),
    "rolls": both_axes(lambda a, axis: jnp.roll(a, len(a) // 3, axis) - jnp.roll(a, -1, axis)),
    "blocks": lambda a: jnp.block([[a, a[:, :2]], [jnp.sin(a), a[:, 3:5]]]).max(0),
    "differences": lambda a: (jnp.diff(a, 2, 0), a[1:-1, 2:] * a[:-2, :-2], a[:0].sum(0)),
    "pads": lambda a: (jnp.pad(a, ((1, 2), (0, 3))), lax.pad(a, 1.0, ((-2, 3, 2), (1, -1, 1)))),
    "strided slices": lambda a: (
        lax.slice(a, (0, 1), a.shape, (1, 2)),
        lax.slice(a, (2, 7), (len(a), 8), (3, 1)),
    ),
    "dynamic slices": lambda a: (
        lax.dynamic_slice(a, (start(a), start(a) + 500), (len(a) - 3, 4)),
        lax.dynamic_slice_in_dim(a, start(a).astype(np.uint8), 2),
        lax.dynamic_slice(a, (start(a) + 1, start(a) + 2), (3, a.shape[1])),
    ),
    "dynamic updates": lambda a: (
        lax.dynamic_update_slice(a, a[3:, :4] * 2, (start(a), start(a) + 500)),
        lax.dynamic_update_slice(a, a[:2] * 2, (start(a) + 3, start(a) + 2)),
    ),
    "gathers": lambda a: (
        jnp.take(a, AT, 0, fill_value=7),
        a[AT.astype(np.uint8)],
        a[AT, AT[::-1]],
    ),
    "gathers along an axis": lambda a: jnp.take_along_axis(a, jnp.abs(integers(a)), 1),
    "gathers of slices": lambda a: (gathered(a, "fill"), gathered(a, "clip")),
    "scatters": lambda a: (a.at[AT].add(1), a.at[AT].max(a[:7], mode="clip"), a.at[:, 4].set(0)),
    "updates of the interior": lambda a: (
        a.at[1:-1, 2:].set(a[2:, :-2] * 2).at[1:].add(a[:-1]).at[:3, 1:].max(a[3:6, 1:])
    ),
    "gradient of such an update": jax.grad(
        lambda a: jnp.sin(a.at[1:-1, 1:].set(a[2:, 1:] ** 2)).sum()
    ),
    "one window at a run's index": one_window,
    "scatters of slices": lambda a: (scattered(a, "drop"), scattered(a, "clip")),
    "scatters along an axis": jax.grad(
        lambda a: jnp.take_along_axis(a, jnp.abs(integers(a)), 1).sum()
    ),
    "convolution": convolved,
    "strided convolution": functools.partial(
        convolved, size=(4, 1), strides=(3, 2), padding=((2, -1), (0, 3))
    ),
    "dilated convolution": functools.partial(
        convolved,
        strides=(2, 1),
        padding=((1, 2), (3, 0)),
        lhs_dilation=(3, 2),
        rhs_dilation=(1, 2),
    ),
    "grouped convolution": functools.partial(
        convolved, padding="VALID", channels=4, feature_group_count=2
    ),
    "max pooling": functools.partial(pooled, combine=lax.max, first=-np.inf),
    "sparse min pooling": functools.partial(
        pooled, combine=lax.min, first=np.inf, size=(2, 3), strides=(3, 3), padding="VALID"
    ),
    "sum pooling": functools.partial(pooled, combine=lax.add, first=0.0),
    "custom pooling": lambda a: lax.reduce_window(
        1 + a, np.float32(1), lax.mul, (3, 2), (2, 1), "SAME", (2, 1), (1, 2)
    ),
    "fft": lambda a: (jnp.fft.irfft(jnp.fft.rfft(a) ** 2), jnp.fft.fft(a, axis=0)),
    "solves": lambda a: (
        jnp.linalg.solve(matrices(a), a[:, :3, None]),
        jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrices(a)[0]), True), a[:3]),
        jnp.linalg.cholesky(matrices(a)),
    ),
    "factorizations": lambda a: (
        jnp.linalg.eigvalsh(matrices(a)),
        jnp.linalg.svdvals(matrices(a)),
        jnp.linalg.qr(matrices(a)),
    ),
    "random bits": lambda a: [
        jax.random.bits(jax.random.key(start(a)), a.shape, x) for x in (np.uint32, np.uint8)
    ],
    "random keys": lambda a: jax.random.key_data(jax.random.split(jax.random.key(1), a.shape)),
    "random rows": lambda a: jax.vmap(
        lambda key: jax.random.bits(jax.random.fold_in(key, 2), a.shape[1:])
    )(keys(a)),
    "composite": lambda a: lax.composite(lambda a: a * 2, name="tests.double")(a).max(0),
    "polynomial": lambda a: jnp.polyval(jnp.array([1.0, 2, 3]), a).max(0),
    "scan": recurrent,
    "reverse scan": functools.partial(recurrent, reverse=True),
    "gradient of a scan": jax.grad(lambda a: jnp.sin(recurrent(a)[1][0]).sum()),
    "while under vmap": jax.vmap(collatz),
    "random loop under vmap": lambda a: jax.vmap(noisy_walk)(keys(a), a),
    "loop that numbers its rows": numbered_rows,
    "cond": lambda a: lax.cond(start(a) > 1, lambda: jnp.sin(a), lambda: jnp.cumsum(a, 1)),
}
# XLA's GPU client takes these from cuDNN, cuFFT, cuSOLVER and CUB, which the stand-in lacks.
NEED_LIBRARIES = {"fft", "solves", "factorizations", "top_k"}
NEED_LIBRARIES |= {name for name in OPERATIONS if "convolution" in name}
