"""A step spends one draw, and the engine's loader prepares each record alone and in secret."""

import itertools
import random

import numpy
import pytest
import torch
from private import QUIET, private, total
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, Subset

memory = pytest.importorskip("opacus.utils.batch_memory_manager")
pytestmark = QUIET


def counter():
    return nn.Linear(16, 1, bias=False)


def after_a_look(loader):
    """A pass without steps must not pay for the replay of a later one."""
    list(loader)
    return itertools.cycle(loader)


REPLAYS = {
    "cycle": itertools.cycle,
    "a list": lambda loader: itertools.cycle(list(loader)),
    "each twice": lambda loader: (batch for batch in loader for _ in range(2)),
    "one batch": lambda loader: itertools.repeat(next(iter(loader))),
    "after a look": after_a_look,
    "another loader": lambda loader: DataLoader(torch.eye(16), 4),
}


@pytest.mark.parametrize("poisson_sampling", [False, True])
@pytest.mark.parametrize("name", REPLAYS)
def test_a_step_without_a_fresh_draw_is_refused(name, poisson_sampling):
    run = private(counter(), DataLoader(torch.eye(16), 4), poisson_sampling=poisson_sampling)
    with pytest.raises(ValueError, match="the loader that make_private returned"):
        for batch in itertools.islice(REPLAYS[name](run.loader), 5):
            run.step(batch)
    fresh = {"each twice": 1, "one batch": 1, "another loader": 0}.get(name, 4)
    assert run.engine.report(1e-5)["steps"] == fresh
    run.step(next(iter(run.loader)))  # The run can go on.


def test_a_batch_that_a_worker_has_prefetched_is_not_drawn_yet():
    run = private(counter(), DataLoader(torch.eye(16), 4, num_workers=1), poisson_sampling=False)
    run.step(batch := next(iter(run.loader)))
    with pytest.raises(ValueError, match="no fresh batch"):
        run.step(batch)


def test_the_pieces_of_a_batch_cannot_be_replayed():
    run = private(counter(), torch.eye(16))
    pieces = memory.wrap_data_loader(
        data_loader=run.loader, max_batch_size=8, optimizer=run.optimizer
    )
    with pytest.raises(ValueError, match="no fresh"):
        for piece in itertools.islice(itertools.cycle(pieces), 4):
            run.step(piece)
    assert run.engine.accountant.history == [(0, 1, 1)]


def test_batches_may_be_read_ahead_or_passed_over():
    run = private(counter(), DataLoader(torch.eye(16), 2))
    for batch in itertools.chain(list(run.loader), itertools.islice(run.loader, 0, None, 2)):
        assert_close(run.step(batch), batch.sum(0), rtol=1e-4, atol=0)
    assert run.engine.accountant.history == [(0, 1 / 8, 12)]


@pytest.mark.parametrize("seed", range(8))
def test_batches_may_be_read_ahead_over_several_passes(seed):
    generator = torch.Generator().manual_seed(seed)
    run = private(counter(), DataLoader(torch.eye(16), 4, generator=generator))
    for batch in [*run.loader, *(next(iter(run.loader)) for _ in range(3))]:
        run.step(batch)
    assert run.engine.report(1e-5)["steps"] == 7


def ragged():
    return [torch.randn(3 + i % 5) for i in range(16)]


def on_the_right(rows):
    return pad_sequence(rows, batch_first=True)


def on_the_left(rows):
    return pad_sequence(rows, batch_first=True, padding_side="left")


def masked(x):
    return x.masked_fill(torch.rand_like(x) < 0.15, 9)


def mixup(rows):
    x, share = on_the_right(rows), torch.rand(())
    return share * x + (1 - share) * x.roll(1, 0)


MIXING = {
    "left padding": on_the_left,
    "left padding and masks": lambda rows: masked(on_the_left(rows)),
    "left padding of random cuts": lambda rows: on_the_left(
        [row[: len(row) - random.randrange(2)] for row in rows]
    ),
    "left padding in lists": lambda rows: {"x": on_the_left(rows).tolist()},
    "left padding with time first": lambda rows: on_the_left(rows).T,
    "centring": lambda rows: (x := on_the_right(rows)) - x.mean(0),
    "scaling": lambda rows: {"x": [(x := on_the_right(rows)) / x.abs().max()]},
    "cutting": lambda rows: torch.stack([row[: min(map(len, rows))] for row in rows]),
    "arrays": lambda rows: (x := on_the_right(rows).numpy()) - x.mean(0),
    "mixup": mixup,
    "a count for all": lambda rows: (on_the_right(rows), sum(map(len, rows))),
    "a mean for all": lambda rows: (x := on_the_right(rows), x.mean()),
    "noise and centring": lambda rows: (x := on_the_right(rows)) - x.mean(0) + torch.randn_like(x),
}
SOUND = {
    "right padding": on_the_right,
    "masks": lambda rows: masked(on_the_right(rows)),
    "lists": lambda rows: on_the_right(rows).tolist(),
    "time first": lambda rows: masked(on_the_right(rows)).T,
    "noise and sorting": lambda rows: torch.stack(
        sorted((row[:3] + torch.randn(3) for row in rows), key=sum)
    ),
    "sorting": lambda rows: on_the_right(sorted(rows, key=len)),
    "noise": lambda rows: on_the_right([row + torch.randn_like(row) for row in rows]),
    "rare masks": lambda rows: (x := on_the_right(rows)) * (torch.rand_like(x) > 0.02),
    "flips": lambda rows: on_the_right([row * random.choice([1, -1]) for row in rows]),
    "in place": lambda rows: on_the_right([row.add_(1) for row in rows]),
    "sizes": lambda rows: (x := on_the_right(rows), *x.shape, random.random(), 0.5, "text"),
    "lengths": lambda rows: (on_the_right(rows), [len(row) for row in rows]),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_collator_that_mixes_records_is_refused(name):
    loader = private(counter(), DataLoader(ragged(), 16, collate_fn=MIXING[name])).loader
    with pytest.raises(ValueError, match=r"change another's row.*padding_side='right'"):
        next(iter(loader))


def test_a_collator_that_mixes_only_some_batches_is_refused():
    sometimes = lambda rows: mixup(rows) if random.random() < 0.2 else on_the_right(rows)
    loader = private(counter(), DataLoader(ragged(), 16, collate_fn=sometimes)).loader
    with pytest.raises(ValueError, match="change another's row"):
        for _ in range(100):
            assert next(iter(loader))[0, 3:].eq(0).all()  # No mixed batch is handed out.


@pytest.mark.parametrize("name", SOUND)
def test_a_collator_that_keeps_records_apart_passes(name):
    loader = private(counter(), DataLoader(ragged(), 8, collate_fn=SOUND[name])).loader
    assert len([batch for _ in range(3) for batch in loader]) == 6


@pytest.mark.parametrize("name", ["left padding", "centring", "right padding", "noise"])
def test_a_data_set_that_reads_whole_batches_is_held_to_the_same_rule(name):
    class Transformed(list):
        def __getitems__(self, rows):
            return list((MIXING | SOUND)[name]([self[row] for row in rows]))

    loader = private(counter(), DataLoader(Subset(Transformed(ragged()), range(16)), 16)).loader
    if name in SOUND:
        assert next(iter(loader)).shape == (16, 7)
    else:
        with pytest.raises(ValueError, match="data set or collate_fn lets one record"):
            next(iter(loader))


def numbers():
    return torch.tensor([torch.rand(()), random.random(), numpy.random.random()])


class Augmented(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, row):
        return numbers()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_what_touches_a_record_ignores_the_global_seeds(is_seeded, workers):
    def run():
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        loader = DataLoader(
            Augmented(),
            2,
            collate_fn=lambda rows: torch.stack([torch.cat([row, numbers()]) for row in rows]),
            generator=torch.Generator().manual_seed(1) if is_seeded else None,
            num_workers=workers,
        )
        run = private(model := nn.Linear(6, 1), loader)
        loss = lambda model, x: total(model, x) * torch.rand(())
        losses = run.optimizer.clipped_grad(model, loss)(torch.ones(2, 6)).losses
        return torch.cat([next(iter(run.loader)).flatten(), losses]), numbers()

    (first, after), (second, other_after) = run(), run()
    assert (first == second).all() if is_seeded else (first != second).all()
    assert torch.equal(after, other_after)  # The user's own numbers stay repeatable.
