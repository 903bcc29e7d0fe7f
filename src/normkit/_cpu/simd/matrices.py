"""Emits the product of a constant matrix and some vectors, in few instructions.

Zeros are skipped. The rows or the columns for the points p and −p differ only in every other sign,
and so share their even and their odd terms.
"""

from collections.abc import Sequence

from normkit._core.winograd import Coefficients
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.vector import Vector

_Term = tuple[float, Vector]


def times(matrix: Coefficients, vectors: Sequence[Vector]) -> list[Vector]:
    """Returns the sum of the vectors with each row's coefficients."""
    rows, vectors = [list(row) for row in matrix], list(vectors)
    for j in _pairs(list(zip(*matrix, strict=True))):
        vectors[j : j + 2] = vectors[j] + vectors[j + 1], vectors[j] - vectors[j + 1]
        for i, row in enumerate(rows):
            row[j : j + 2] = (0.0, row[j]) if i % 2 else (row[j], 0.0)
    found: dict[int, Vector] = {}
    for i in _pairs(rows):
        terms = _terms(rows[i], vectors, 0, step=2), _terms(rows[i], vectors, 1, step=2)
        # The odd terms' common factor costs nothing in the last multiply-add.
        even, factor = _sum(terms[0]), terms[1][-1][0]
        odd = _sum([(coefficient / factor, vector) for coefficient, vector in terms[1]])
        found[i], found[i + 1] = _plus(even, factor, odd), _plus(even, -factor, odd)
    return [found.get(i) or _sum(_terms(row, vectors)) for i, row in enumerate(rows)]


def _pairs(lines: Sequence[Sequence[float]]) -> list[int]:
    """Returns the index of each line that the next one equals, with the odd entries negated."""
    return [
        index
        for index, line in enumerate(lines[:-1])
        if any(line[::2]) and any(line[1::2])
        if [-a if j % 2 else a for j, a in enumerate(line)] == list(lines[index + 1])
    ]


def _terms(
    row: Sequence[float], vectors: Sequence[Vector], first: int = 0, step: int = 1
) -> list[_Term]:
    return [(row[j], vectors[j]) for j in range(first, len(row), step) if row[j] != 0]


def _sum(terms: Sequence[_Term]) -> Vector:
    """Starts from a term that needs no product, if there is one."""
    (coefficient, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if coefficient == 1 else total * coefficient
    for term in others:
        total = _plus(total, *term)
    return total


def _plus(total: Vector, coefficient: float, vector: Vector) -> Vector:
    # A negated vector costs nothing in a multiply-add, and a second constant costs a register.
    signed, size = vector if coefficient > 0 else -vector, abs(coefficient)
    return total + signed if size == 1 else multiply_add(signed, vector.like(size), total)
