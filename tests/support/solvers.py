"""A fitted solver whose result is known."""

from itertools import pairwise


def euler_as_fitted(sigmas, visits, directions=1):
    """The weights with which the fitted solver takes Euler's steps between these of the noise levels."""
    strides = [sigmas[end] - sigmas[start] for start, end in pairwise([*visits, len(sigmas) - 1])]
    terms = [weight for stride in strides for weight in (stride, 0)[:directions]]
    weights = [[1, *terms[: directions * passes]] for passes in range(1, len(visits) + 1)]
    return {"steps": list(visits), "levels": [float(sigmas[step]) for step in visits], "weights": weights}
