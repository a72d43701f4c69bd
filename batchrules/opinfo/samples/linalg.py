"""Factorisations, solvers, distances and Fourier transforms."""

from typing import Any

import torch
from torch import Tensor

from . import Index, Pos, Prob, S, Spec, T, Table


def Regular(*shape: int) -> Spec:
    """Well-conditioned matrices."""
    return T(*shape).map(lambda x: x + 5 * torch.eye(*shape[-2:]))


POISONED = ["nan", "nan(grad)"]  # LAPACK refuses NaN in a least-squares problem
PIVOTS = Index(5, 2, 4, low=1).to(torch.int32)
SYSTEMS = [S(Regular(1, 4, 4), T(4)), S(Regular(4, 4), T(2, 4, 2)), S(Regular(2, 2, 2), T(2, 2))]


def _ldl(op: Any, matrix: Tensor, sides: Tensor) -> Any:
    return op(*torch.linalg.ldl_factor_ex(matrix + matrix.mT)[:2], sides)


def _lu(op: Any, sides: Tensor, matrix: Tensor) -> Any:
    return op(sides, *torch.linalg.lu_factor_ex(matrix)[:2])


def _lu_first(op: Any, matrix: Tensor, sides: Tensor, **options: bool) -> Any:
    return op(*torch.linalg.lu_factor_ex(matrix)[:2], sides, **options)


def _cdist(op: Any, grad: Tensor, a: Tensor, b: Tensor, p: float) -> Any:
    return op(grad.contiguous(), a, b, p, torch.cdist(a, b, p).contiguous())


def _contiguous(op: Any, x: Tensor, p: float) -> Any:
    return op(x.contiguous(), p)


def _twice(op: Any, a: Tensor) -> Any:
    """Under two derivatives, where the rule takes over.

    Only the value is kept: the loop's own mixes of forward and reverse mode can be wrong.
    """
    return torch.func.vjp(lambda a: torch.func.vjp(op, a)[0], a)[0]


def _pdist(op: Any, grad: Tensor, x: Tensor, p: float) -> Any:
    return op(grad, x.contiguous(), p, torch.pdist(x, p).contiguous())


def _real(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = op(*args, **kwargs).resolve_conj()
    return torch.stack([result.real, result.imag])


def _inverse(op: Any, parts: Tensor, window: Tensor) -> Any:
    return op(torch.complex(parts[0], parts[1]), 4, 2, window=window)


SAMPLES: Table = {
    "linalg_lu": [
        S(Regular(2, 4, 2)),
        S(Regular(2, 4)),
        S(T(0, 2, 4), pivot=False).no_grad(),  # The CPU has no other way without pivoting.
        S(T(4)).rejected(),
    ],
    "ormqr": [
        S(T(4, 2), T(2), T(4, 5)),
        S(T(2, 4, 2), T(2, 2), T(2, 5, 4), False, True),
        S(T(4, 2), T(2), T(4)).rejected(),
    ],
    "linalg_ldl_solve": [
        S(Regular(4, 4), T(4, 2)).via(_ldl),
        S(Regular(2, 2, 2), T(2, 5)).via(_ldl),
    ],
    "_linalg_solve_ex": [
        *(sample.outputs(0) for sample in SYSTEMS),
        S(Regular(2, 2), T(4, 5, 2), left=False).no_grad(),
        S(Regular(4, 4), T(4), left=False).rejected(),
    ],
    "linalg_lstsq": [
        S(Regular(1, 4, 2), T(1, 4), driver="gels").outputs(0).unless(check=POISONED),
        S(Regular(4, 2), T(4, 2), driver="gels").outputs(0, 1).unless(check=POISONED),
        S(Regular(2, 4), T(4)).rejected(),
    ],
    "lu_unpack": [
        S(T(2, 4, 4), PIVOTS),
        S(T(2, 4, 4), PIVOTS, True, False),
        S(T(2, 4, 4), PIVOTS, False, True),
        S(T(4), PIVOTS).rejected(),
    ],
    "linalg_householder_product": [S(T(2, 4, 2), T(2, 2)), S(T(4), T()).rejected()],
    "_cdist_forward": [
        S(T(2, 4, 2), T(5, 2), 2.0, None),
        S(T(1, 1, 2), T(2, 2), 2.0, 1),
        S(T(4), T(4), 2.0, None).rejected(),
    ],
    "_euclidean_dist": [
        S(T(2, 4, 2), T(2, 5, 2)),
        S(T(4, 2), T(3, 5, 2)),
        S(T(4), T(4)).rejected(),
    ],
    "linalg_lu_solve": [
        S(Regular(4, 4), T(2, 4, 2)).via(_lu_first),
        S(Regular(2, 4, 4), T(2, 4), left=False, adjoint=True).via(_lu_first),
    ],
    "lu_solve": [S(T(2, 4, 2), Regular(4, 4)).via(_lu)],
    "linalg_tensorsolve": [S(Regular(4, 4).map(lambda x: x.view(4, 2, 2)), T(4))],
    "linalg_cond.p_str": [S(Regular(4, 4), "fro")],
    "linalg_matrix_rank": [S(T(4, 5), 1.0)],
    "linalg_matrix_rank.tol_tensor": [S(T(2, 4, 5), Pos(2)).unless(check=POISONED)],
    "linalg_matrix_rank.atol_rtol_tensor": [
        sample.unless(check=POISONED)
        for sample in (
            S(T(2, 4, 5), atol=Pos()),
            S(T(4, 4), rtol=Prob(), hermitian=True),
            S(T(2, 4, 2), atol=Pos(2), rtol=Prob()),
            S(T(4, 1).map(lambda x: x.repeat(1, 5))),
            S(T(2, 0, 4), atol=Pos()),
            S(T(4), atol=Pos()).rejected(),
        )
    ],
    "linalg_pinv.atol_rtol_tensor": [
        S(Regular(2, 4), rtol=Prob().map(lambda x: x / 100).no_grad()),
        S(T(0, 4), atol=Pos().no_grad()),
    ],
    "linalg_pinv.rcond_tensor": [S(Regular(2, 4), Prob().map(lambda x: x / 100).no_grad())],
    "chain_matmul": [S([T(2, 4), T(4, 5), T(5, 2)])],
    "_cdist_backward": [S(T(2, 4, 5), T(4, 2), T(2, 5, 2), p).via(_cdist) for p in (2.0, 1.5)],
    "pdist": [S(T(4, 2)), S(T(5, 4), 1.5), S(T(4)).rejected()],
    "_pdist_forward": [
        S(T(19, 6), p).via(_contiguous).reaches("Distances", "DistancesBackward")
        for p in (2.0, 1.0, torch.inf)
    ],
    "det linalg_det": [
        S(T(2, 3, 3).map(lambda a: a / 4 + torch.eye(3))).via(_twice),
        S(T(2, 3)).rejected(),
    ],
    "_pdist_backward": [S(T(6), T(4, 2), p).via(_pdist) for p in (2.0, 1.5)],
    "stft": [S(T(2, 12), 4, 2, 4, Pos(4), return_complex=True).via(_real)],
    "stft.center": [S(T(12), 4, 2, 4, Pos(4), return_complex=True).via(_real)],
    "istft": [S(T(2, 3, 5), Pos(4).shared()).via(_inverse)],
    "_fft_c2c": [
        S(T(2, 4, 2).map(torch.view_as_complex), dims, 0, True).via(_real) for dims in ([1], [])
    ],
    "fft_ihfft2 fft_ihfftn": [S(T(2, 4, 5)).via(_real)],
}
