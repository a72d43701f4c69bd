"""torch.nn.functional, with its norms written out. Some of PyTorch's own formulas for their second
and third derivatives are wrong, and docs/contributing/rules.md lists them."""

from types import SimpleNamespace

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def standardised(x, dims, eps):
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def affine(x, weight, bias, at=...):
    x = x if weight is None else x * weight[at]
    return x if bias is None else x + bias[at]


BY_CHANNEL = (slice(None), None)


def layer_norm(x, row, weight, bias, eps):
    return affine(standardised(x, list(range(-len(row), 0)), eps), weight, bias)


def group_norm(x, groups, weight, bias, eps):
    normal = standardised(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return affine(normal, weight, bias, BY_CHANNEL)


def batch_norm(x, mean, variance, weight, bias, training=False, eps=1e-5):
    if training:
        return affine(standardised(x, [0, 2], eps), weight, bias, BY_CHANNEL)
    normal = (x - mean[BY_CHANNEL]) * (variance[BY_CHANNEL] + eps).rsqrt()
    return affine(normal, weight, bias, BY_CHANNEL)


def instance_norm(x, mean, variance, weight, bias, eps):
    return affine(standardised(x, [2], eps), weight, bias, BY_CHANNEL)


def by_formula(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


WRITTEN_OUT = (layer_norm, group_norm, batch_norm, instance_norm)
FUNCTIONAL = SimpleNamespace(**vars(F) | {each.__name__: each for each in WRITTEN_OUT})
# These norms' layouts can send attention to the flash kernel, which has a first derivative only.
WITHOUT_FLASH = SimpleNamespace(**vars(FUNCTIONAL) | {"scaled_dot_product_attention": by_formula})
