"""The functions that the conformance cases and the benchmarks fuse."""

from typing import Any

import numpy as np

from glasshost.ops.fuse.function import fuse

Several = tuple[Any, ...]


@fuse(ndim=(1, 2, 2, 2, 2, 2, 1))
def kalman(x: Any, p: Any, f: Any, q: Any, h: Any, r: Any, z: Any) -> Several:
    x, p = f @ x, f @ p @ f.T + q
    gain = np.linalg.solve(h @ p @ h.T + r, h @ p).T
    rest = np.eye(len(x)) - gain @ h
    return x + gain @ (z - h @ x), rest @ p @ rest.T + gain @ r @ gain.T


@fuse(ndim=2)
def riccati(p: Any, a: Any, b: Any, q: Any, r: Any) -> Several:
    pa = p @ a
    coupling = b.T @ pa
    gain = np.linalg.solve(b.T @ (p @ b) + r, coupling)
    return a.T @ pa + q - coupling.T @ gain, gain


@fuse(ndim=1)
def rodrigues(w: Any) -> Any:
    (x, y, z), t = w, np.linalg.norm(w)
    k = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    first = np.where(t > 0, np.sin(t) / t, 1)
    second = np.where(t > 0, (1 - np.cos(t)) / t**2, 0.5)
    return np.eye(3) + first * k + second * (k @ k)


@fuse(ndim=1)
def elementwise(x: Any, y: Any) -> Any:
    size, unit = abs(x) + 0.125, np.clip(x / 4, -0.9, 0.9)
    return np.stack(
        [
            *(x + y, x - y, x * y, x / y, -x, size**y, np.sign(x), np.floor(y)),
            *(np.minimum(x, y), np.maximum(x, y), np.where(x < y, x, 2 * y)),
            1.0 * (x < y) + 2.0 * (x <= y) + 4.0 * (x == y) + 8.0 * (x != y),
            *(np.sqrt(size), np.exp(x), np.log(size), np.sin(x), np.cos(y), np.tan(unit)),
            *(np.arcsin(unit), np.arccos(unit), np.arctan2(y, x), np.tanh(x)),
        ]
    )


@fuse(ndim=(1, 1, 0, 0, 0))
def leapfrog(x: Any, v: Any, mass: Any, dt: Any, drag: Any) -> Several:
    v = v * (1 - drag) - dt / mass * x
    return x + dt * v, v, mass * np.dot(v, v) / 2


@fuse(ndim=(2, 1))
def gate(s: Any, residual: Any) -> Several:
    distance = residual @ np.linalg.solve(s, residual)
    return distance < 1, (residual > 0) & ~(residual > 1), distance


@fuse(ndim=2)
def whiten(s: Any, b: Any) -> Several:
    factor = np.linalg.cholesky(s)
    return np.linalg.inv(factor) @ b, np.linalg.slogdet(factor)[1], np.linalg.det(b)


@fuse(ndim=2)
def decompositions(a: Any) -> Several:
    """No result depends on the vectors' signs, of which NumPy's are arbitrary."""
    w, v = np.linalg.eigh(a.T @ a)
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    q, r = np.linalg.qr(a)
    return v * np.sqrt(w) @ v.T, u @ vh, s, q, r


@fuse(ndim=2)
def blocks(a: Any, b: Any) -> Several:
    whole = np.block([[a, b[:20, :12]], [b[20:, 4:24], a[::-1, 8:][:12].T]])
    product = whole.T @ b
    product[3:23, 5:25] = product[3:23, 5:25] - a.T
    return product, np.trace(whole), product[::2].sum(axis=0)


@fuse(ndim=(1, 1, 2, 2, 2, 2))
def skin(vertex: Any, weights: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Linear-blend skinning, with four bones of 3x4."""
    blend = weights[0] * a + weights[1] * b + weights[2] * c + weights[3] * d
    return blend[:, :3] @ vertex + blend[:, 3]


@fuse(ndim=(2, 2, 2, 0))
def edge_error(start: Any, end: Any, measured: Any, weight: Any) -> Several:
    """Of one edge of a pose graph."""
    error = np.linalg.solve(start, end) - measured
    return error, weight * np.sum(error * error) < 1


@fuse(ndim=(2, 1))
def power_iteration(a: Any, x: Any) -> Any:
    for _ in range(60):
        x = a @ x
        x = x / np.linalg.norm(x)
    return x
