"""The stored format of projections, written from its description in docs/reductions.md."""

import hashlib

import torch


def project(gradients, dim, seed):
    result = 0
    for name, gradient in gradients.items():
        shape = gradient.shape[1:]
        values = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        values = values.double().reshape(len(gradient), shape[0] if len(shape) > 1 else 1, -1)
        _, rows, columns = values.shape
        key = f"batchrules.project.1 {seed} {dim} {'x'.join(str(size) for size in shape)} {name}"
        stream = hashlib.shake_256(key.encode("utf-8")).digest(8 * (rows + columns))
        words = [int.from_bytes(stream[i : i + 8], "little") for i in range(0, len(stream), 8)]
        signs = torch.tensor([-1 if word % 2 else 1 for word in words])

        row_buckets = []
        for i in range(rows):
            n = i % dim
            if n == 0:
                deck = list(range(dim))
            other = n + words[i] // 2 % (dim - n)
            deck[n], deck[other] = deck[other], deck[n]
            row_buckets.append(deck[n])
        column_buckets = [words[rows + j - j % dim] // 2 % dim + j for j in range(columns)]

        buckets = (torch.tensor(row_buckets)[:, None] + torch.tensor(column_buckets)) % dim
        signed = values * signs[:rows, None] * signs[rows:]
        result += signed.new_zeros(len(values), dim).index_add_(
            1, buckets.flatten(), signed.flatten(1)
        )
    return result
