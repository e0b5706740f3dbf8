"""Coordinates in which the Jacobian is diagonal and units have gone.

Each accepted point gets a new frame, made from derivatives taken in the last one. Rank, step
length and convergence are all judged there, so none of them depends on how the data, the
parameters or the function are scaled.
"""

from typing import NamedTuple

from mest_jax.engine.kernels import SecondOrder
from mest_jax.solvers.linalg import EPS, Truth, inverse_root, namespace, settle
from mest_jax.types import Array

# A frame stretches no direction by more than 1e6, or it would amplify rounding error.
_REGULARISATION = 1e-12
# With that stretch, a design counts as collinear past a scaled condition number of about 3e11.
FLAT_CURVATURE = 1e-11
# An equation is constant if its spread exceeds its squared mean by less than the first share.
# Its scale is then at least the second share of its terms.
_CONSTANT_EXCESS, _CONSTANT_SCALE = 1e-9, 1e-5
# Added to the diagonal of a correlation matrix before it is factorised.
_JITTER = 1e-13


class Point(NamedTuple):
    """An evaluation and the frame that it was made in.

    Attributes:
        memory: How much of that frame's metric the next one keeps. After a poor step it stops
            a direction whose curvature is vanishing from taking over the trust region.
        equation_scale: The size of each equation, carried along as a first guess.
    """

    theta: Array
    derivatives: SecondOrder
    left: Array
    right: Array
    memory: Array
    equation_scale: Array


class Factorisation(NamedTuple):
    """The linearisation `left @ psi(theta + right @ z) = score + curvature * z`.

    Attributes:
        flat: Directions in which float64 resolves no curvature.
        pinned: Directions that would move a parameter off the bound that holds it.
    """

    left: Array
    right: Array
    right_inverse: Array
    curvature: Array
    score: Array
    meat: Array
    flat: Array
    pinned: Array
    equation_scale: Array

    @property
    def compliance(self) -> Array:
        """The inverse curvature, and 0 in the directions that do not move."""
        return namespace(self.score).where(self.flat | self.pinned, 0.0, 1 / self.curvature)

    @property
    def is_definite(self) -> Truth:
        return (~self.flat & (self.curvature > 0)).all(-1)

    def move(self, step: Array) -> Array:
        """The change of the parameters that is `step` in the frame."""
        return namespace(self.score).matvec(self.right, step)

    def step_of(self, move: Array) -> Array:
        return namespace(self.score).matvec(self.right_inverse, move)

    def solve(self, change: Array) -> Array:
        """The step that changes the mean of psi by `change`."""
        return namespace(self.score).matvec(self.left, change) * self.compliance

    def prediction_error(self, move: Array, score: Array) -> Array:
        """How far the `score` after a `move` is from its linear prediction, as a step."""
        response = (namespace(move).matvec(self.left, score) - self.score) / self.curvature
        return response - self.step_of(move)

    @property
    def covariance(self) -> Array:
        """The sandwich of the frame's coordinates."""
        compliance = self.compliance
        return self.meat * compliance[..., None] * compliance[..., None, :]

    @property
    def jacobian(self) -> Array:
        """In the parameters' and equations' own units."""
        linalg = namespace(self.score).linalg
        return linalg.solve(self.left, self.curvature[:, None] * self.right_inverse)


def factorise_objective(point: Point, on_bound: Array | None) -> Factorisation:
    """Eigenvectors of the Hessian in a metric made of its size and the scores' spread."""
    xp = namespace(point.derivatives.score)
    hessian = (point.derivatives.jacobian + point.derivatives.jacobian.T) / 2
    bending = xp.abs(xp.diag(hessian))
    meat = _finite(point.derivatives.meat)
    dispersion = _positive(xp.trace(meat) / _positive(bending.sum(), xp.sqrt(xp.trace(meat))))
    metric = meat / dispersion + xp.diag(bending + point.memory)
    inverse = xp.linalg.inv(point.right)
    own_scale = xp.sum(inverse * (metric @ inverse), axis=0)
    metric += _REGULARISATION * point.right.T @ (own_scale[:, None] * point.right)
    whiten = _whitening(metric).T

    whitened = whiten.T @ hessian @ whiten
    curvature, rotation, pinned = _eigen(whitened, point.right @ whiten, on_bound)
    change = whiten @ rotation
    right = _released(point.right @ change, on_bound, pinned)
    meat = change.T @ meat @ change
    flat = xp.maximum(xp.abs(curvature), xp.diag(meat) / dispersion) < FLAT_CURVATURE
    score = point.derivatives.score @ right
    inverse = xp.linalg.solve(change, inverse)
    scale = point.equation_scale
    return Factorisation(right.T, right, inverse, curvature, score, meat, flat, pinned, scale)


def factorise_equations(point: Point) -> Factorisation:
    """Singular vectors of the Jacobian, after whitening the equations and then the parameters."""
    xp = namespace(point.derivatives.score)
    derivatives = point.derivatives
    left_inverse, right_inverse = xp.linalg.inv(point.left), xp.linalg.inv(point.right)
    jacobian = left_inverse @ derivatives.jacobian @ right_inverse
    spread = _finite(derivatives.spread)
    # An equation that is the same in all rows has only its residual for a spread, which vanishes.
    is_constant = spread <= (1 + _CONSTANT_EXCESS) * derivatives.score**2
    floor = _finite(is_constant * _CONSTANT_SCALE * (xp.abs(jacobian) @ xp.abs(point.theta))) ** 2
    scale, column_scale = _balance(jacobian, spread + floor, point.equation_scale)

    meat = _finite(derivatives.meat)
    raw_meat = left_inverse @ meat @ left_inverse.T
    to_spread = xp.sqrt(spread / _positive(xp.diag(raw_meat))) / scale
    balanced = jacobian / scale[:, None] / column_scale
    row_metric = raw_meat * xp.outer(to_spread, to_spread) + balanced @ balanced.T
    row_metric += _REGULARISATION * xp.eye(len(scale))
    left_change = (_whitening(row_metric) / scale) @ left_inverse

    tall = left_change @ derivatives.jacobian
    own_scale = xp.sum((tall @ right_inverse) ** 2, axis=0)
    metric = tall.T @ tall + point.memory * xp.eye(len(scale))
    metric += _REGULARISATION * point.right.T @ (own_scale[:, None] * point.right)
    whiten = _whitening(metric).T

    row_rotation, curvature, rotation = xp.linalg.svd(tall @ whiten)
    left_change, change = row_rotation.T @ left_change, whiten @ rotation.T
    terms = xp.abs(left_change) @ xp.abs(derivatives.jacobian)
    rounding = xp.sum(terms * xp.abs(change).T, axis=1)
    flat = curvature < xp.maximum(100 * FLAT_CURVATURE, 50 * EPS * rounding)
    left = left_change @ point.left
    right, inverse = point.right @ change, xp.linalg.solve(change, right_inverse)
    score, meat = left @ derivatives.score, left_change @ meat @ left_change.T
    pinned = xp.zeros_like(flat)
    return Factorisation(left, right, inverse, curvature, score, meat, flat, pinned, scale)


def is_lagging(spread: Array, factors: Factorisation) -> bool:
    """Whether an equation's scale is still on its way down from that of a far start."""
    further = _balance(factors.jacobian, spread, factors.equation_scale)[0]
    return bool(((spread > 0) & (3 * further < factors.equation_scale)).any())


def _balance(jacobian: Array, spread: Array, guess: Array) -> tuple[Array, Array]:
    """Scales for the rows and columns of a Jacobian that do not depend on units.

    An equation's scale is its spread across rows, plus what the parameters contribute to it.
    The second part gives a scale to equations that do not vary, such as `a - b - difference`.
    """
    xp = namespace(jacobian)
    squares = jacobian**2

    def columns(variance: Array) -> Array:
        return _positive((1 / variance) @ squares)

    def refine(variance: Array) -> Array:
        return _positive(spread + 0.9 * squares @ (1 / columns(variance)), variance)

    variance = settle(refine, _positive(guess**2, _positive(spread)), 64)
    return xp.sqrt(variance), xp.sqrt(columns(variance))


def _eigen(hessian: Array, right: Array, on_bound: Array | None) -> tuple[Array, Array, Array]:
    """Eigenvalues and vectors, among the directions that leave `on_bound` where they are."""
    xp = namespace(hessian)
    size, hessian = len(hessian), (hessian + hessian.T) / 2
    if on_bound is None:
        curvature, rotation = xp.linalg.eigh(hessian)
        return curvature, rotation, xp.zeros(size, bool)
    normals = right[xp.argsort(~on_bound, stable=True)].T
    across = xp.linalg.qr(normals)[0] * (xp.arange(size) < on_bound.sum())
    across = across @ across.T
    along = xp.eye(size) - across
    hessian = along @ hessian @ along
    # An eigenvalue above all the others keeps the two subspaces apart.
    curvature, rotation = xp.linalg.eigh(hessian + (2 * xp.linalg.norm(hessian) + 1) * across)
    pinned = xp.arange(size) >= size - on_bound.sum()
    return xp.where(pinned, 1.0, curvature), rotation, pinned


def _released(right: Array, on_bound: Array | None, pinned: Array) -> Array:
    """Exact zeros where free directions meet pinned parameters, whose slopes may be huge."""
    xp = namespace(right)
    return right if on_bound is None else xp.where(on_bound[:, None] & ~pinned, 0.0, right)


def _whitening(metric: Array) -> Array:
    """A triangular W with `W @ metric @ W.T` the identity; empty directions keep their scale."""
    xp = namespace(metric)
    scale = xp.sqrt(_positive(xp.diag(metric)))
    identity = xp.eye(len(metric))
    correlation = xp.where(identity > 0, 1 + _JITTER, metric / scale / scale[:, None])
    whiten, _ = inverse_root((correlation + correlation.T) / 2)
    return xp.where(xp.isfinite(whiten).all(), whiten, identity) / scale


def _positive(x: Array, otherwise: Array | float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where((x > 0) & xp.isfinite(x), x, otherwise)


def _finite(x: Array) -> Array:
    """Squares of scores overflow long before the scores do; such a point is still usable."""
    xp = namespace(x)
    return xp.where(xp.isfinite(x).all(), x, 0.0)
