"""per_sample_grad on code that reads values in Python, or whose shapes follow from them."""

import pytest
import torch
import torch.nn.functional as F
from per_sample import assert_same, check, counted, loop_gradients, output_loss, weighted_sum
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from batchrules import per_sample_grad

pytestmark = pytest.mark.any_device

LENGTHS = torch.tensor([4, 2, 4, 1, 2])


def guarded(n):
    try:
        return int(n)
    except Exception:
        return -1


FACTORS = {
    "if": lambda n: 2 if n > 2 else 3,
    "nested if": lambda n: 2 if n > 2 else 3 if n > 1 else 5,
    "item": lambda n: n.item(),
    "float": lambda n: float(n / 3),
    "index": lambda n: [1, 2, 3, 5, 7][n],
    "size": lambda n: torch.ones(n[0]).sum(),
    "slice": lambda n: torch.arange(9)[: n[0]].sum(),
    "tolist": lambda n: sum(n.repeat(2).tolist()),
    "equal": lambda n: 1 + torch.equal(n, torch.tensor([2])),
    "allclose": lambda n: 1 + torch.allclose(n / 2, torch.ones(1)),
    "nan": lambda n: 1 + ((n - 2.0).sqrt().item() > 1),
    "caught": guarded,
}


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("name", FACTORS)
def test_samples_that_differ_are_split(name, chunk_size):
    loss = lambda model, x, n: output_loss(model, x) * FACTORS[name](n)
    check(nn.Linear(3, 2), loss, torch.randn(5, 3), LENGTHS, chunk_size=chunk_size)


@pytest.mark.parametrize(("flags", "runs"), [([0.5, 2, 3, 4], 1), ([0.5, 0, 3, 0], 3)])
def test_a_truth_value_splits_in_two_at_most(flags, runs):
    loss = counted(lambda model, x, flag: output_loss(model, x if flag else -x))
    per_sample_grad(nn.Linear(3, 2), loss)(torch.randn(4, 3), torch.tensor(flags))
    assert len(loss.runs) == 1 + runs  # With the check of one sample.


def test_branches_may_use_different_parameters():
    experts = nn.ModuleList(nn.Linear(3, 2) for _ in range(5))
    check(experts, lambda m, x, n: output_loss(m[n.item()], x), torch.randn(5, 3), LENGTHS)


def test_a_branch_in_backward():
    def loss(model, x):
        output = model(x)
        output.register_hook(lambda grad: grad if grad.sum() > 0 else -grad)
        return output.square().sum()

    check(nn.Linear(3, 2), loss, torch.randn(8, 3))


def test_argument_validation():
    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    loss = lambda model, x, variance: F.gaussian_nll_loss(model(x), x, variance)
    variance = torch.rand(4, 3) + 0.1
    check(model, loss, x, variance)
    variance[2, 0] = -1
    with pytest.raises(ValueError, match="negative entry"):
        per_sample_grad(model, loss, strict=True)(x, variance)


def test_a_random_branch_keeps_its_odds():
    """As in LayerDrop. Redrawing until a group agrees would make the rare branch vanish."""
    model = nn.ParameterList([torch.ones(())])
    loss = lambda p, x: (p[0] * x).sum() * (0 if torch.rand(()) < 0.25 else 1)
    gradients_of = per_sample_grad(model, loss, strict=True)
    with pytest.warns(UserWarning, match="branches on a random value"):
        kept = torch.cat([gradients_of(torch.ones(6))["0"] for _ in range(100)])
    assert 0.69 < kept.mean() < 0.81


@pytest.mark.parametrize("read", [bool, torch.Tensor.item, lambda t: torch.allclose(t, t)])
def test_a_bare_vmap_keeps_its_error(read):
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda t: t * read(t))(torch.ones(3))


def test_a_vmap_inside_the_loss_keeps_its_error():
    loss = lambda model, x: torch.vmap(lambda t: t * t.item())(model(x)[0]).sum()
    with pytest.raises(RuntimeError, match="vmap"):
        per_sample_grad(nn.Linear(3, 2), loss)(torch.randn(4, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed_sequences(kind, bidirectional):
    def loss(model, x, lengths):
        packed = pack_padded_sequence(model[0](x), lengths.cpu(), True, enforce_sorted=False)
        output, state = model[1](packed)
        padded, _ = pad_packed_sequence(output, batch_first=True, total_length=4)
        return weighted_sum(padded) + weighted_sum(state)

    model = nn.ModuleList([nn.Linear(3, 3), kind(3, 2, 2, bidirectional=bidirectional)])
    check(model, loss, torch.randn(5, 4, 3), LENGTHS)


def test_a_packed_sequence_as_the_batch():
    model, x = nn.GRU(3, 2), torch.randn(5, 4, 3)
    pack = lambda x, lengths: pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
    loss = lambda model, packed: weighted_sum(model(packed)[1])
    expected = loop_gradients(model, lambda m, x, n: loss(m, pack(x, n)), x, LENGTHS)
    assert_same(per_sample_grad(model, loss, strict=True)(pack(x, LENGTHS)), expected)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("left_aligned", [False, True])
def test_transformer_encoder_in_eval_mode(frozen, left_aligned):
    """Frozen, it runs on nested tensors and gives zeros at the padding."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = nn.ModuleList([encoder.requires_grad_(not frozen), nn.Linear(8, 2)]).eval()
    padding = torch.arange(4) >= LENGTHS[:, None]
    loss = lambda m, x, padding: output_loss(m[1], m[0](x, src_key_padding_mask=padding))
    check(model, loss, torch.randn(5, 4, 8), padding if left_aligned else padding.flip(1))


SELECTIONS = {
    "index": lambda h, mask: h[mask],
    "index of rows": lambda h, mask: h[:, mask[0].any(1) | True][..., mask[0].any(0)],
    "nothing": lambda h, mask: h[mask & False].sum() + h,
    "masked_select": lambda h, mask: h.masked_select(mask.any(1)),
    "nonzero": lambda h, mask: h.sum() * mask.nonzero(),
    "as_tuple": lambda h, mask: h[torch.nonzero(mask.long(), as_tuple=True)],
    "where": lambda h, mask: h[torch.where(mask)],
    "unique": lambda h, mask: h * mask.flatten(1).long().argmax(1).unique_consecutive(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_of_one_size(name):
    masks = torch.stack([torch.eye(2, 3).bool().roll(i, 1) for i in range(3)])
    loss = lambda model, x, mask: weighted_sum(SELECTIONS[name](model(x), mask))
    check(nn.Linear(3, 3), loss, torch.randn(3, 2, 3), masks)


def test_a_random_selection_keeps_its_odds():
    """Vectorising the batches that select nothing, and redrawing the others, would halve them."""
    loss = lambda p, x: (p[0] * x)[torch.rand(1) < 0.1].sum()
    gradients_of = per_sample_grad(nn.ParameterList([torch.ones(())]), loss)
    with pytest.warns(UserWarning, match="dynamic shape"):
        selected = torch.cat([gradients_of(torch.ones(8))["0"] for _ in range(150)])
    assert 0.08 < selected.mean() < 0.12


def test_a_mask_of_the_wrong_shape_is_refused():
    loss = lambda model, x, mask: model(x)[mask].sum() + model(x)[mask[:, :2]].sum()
    with pytest.raises(IndexError, match="shape of the mask"):
        per_sample_grad(nn.Linear(3, 3), loss)(torch.randn(2, 3), torch.ones(2, 3).bool())
