"""Private training through Lightning, Accelerate and the Trainer, on one rank and on two."""

import os
import socket
import subprocess
import sys
from functools import partial

import private_recipes
import pytest
import torch
from private import QUIET

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]


def test_lightning(tmp_path, monkeypatch):
    pytest.importorskip("pytorch_lightning")
    monkeypatch.chdir(tmp_path)
    private_recipes.lightning()


def test_lightning_in_float16(monkeypatch):
    # With a matrix unit, a run in 16 bits is clipped a little harder than one in float32.
    monkeypatch.setattr("batchrules._reductions.precision._has_bfloat16_unit", lambda: False)
    lightning = pytest.importorskip("pytorch_lightning")
    scaler, trained = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3), []
    for plugin in (lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler), None):
        code = private_recipes.LIGHTNING.partition("trainer = ")[0]
        scaled = "loss, scaler=self.trainer.precision_plugin.scaler)"
        exec(
            code.replace("loss)", scaled) if plugin else code, names := private_recipes.started([])
        )
        names["DataLoader"] = partial(names["DataLoader"], generator=torch.Generator())
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True, plugins=plugin)
        trainer.fit(names["Task"]())
        trained.append(names["model"].state_dict())
    torch.testing.assert_close(*trained, rtol=0, atol=2e-4)
    assert scaler.get_scale() == 1024


def test_accelerate(tmp_path, monkeypatch):
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)  # A Trainer leaves its own.
    monkeypatch.chdir(tmp_path)
    private_recipes.accelerate()


def test_two_ranks(tmp_path):
    for name in ("pytorch_lightning", "accelerate", "transformers"):
        pytest.importorskip(name)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, private_recipes.__file__, tmp_path],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=600,
    )
