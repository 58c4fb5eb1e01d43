"""A rank's file is written and hashed a block at a time, with or without a copy of the state."""

import pytest
import torch
from safetensors.torch import load_file

from isotrain.training.checkpoint import transfer
from isotrain.training.checkpoint.catalog import file_record
from support.faults import local_plugin
from support.reference import assert_identical
from support.splits import train


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_safetensors_reads_the_file_and_its_record_is_true(tmp_path, monkeypatch, device):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 64)
    values = torch.arange(105, device=device).view(3, 5, 7)
    tensors = {
        str(kind): values.to(kind)
        for kind in (torch.bool, torch.bfloat16, torch.float32, torch.int64)
    }
    tensors |= {"naïve/scalar": values[0, 0, 1].half(), "empty": values[:0].float()}
    copier, path = transfer.HostCopier(torch.device(device)), tmp_path / "file"
    assert transfer.write_safetensors(tensors, path, copier) == file_record(path)
    for found in (load_file(path), {name: copier.copy(tensor) for name, tensor in tensors.items()}):
        torch.testing.assert_close(found, tensors, atol=0, rtol=0, check_device=False)


@pytest.mark.slow
def test_a_host_with_no_room_for_a_copy_waits_for_the_disk(meaning, tmp_path, capfd):
    body = """
        import time

        @hookimpl
        def before_training(run):
            from isotrain.training.checkpoint import writer
            from isotrain.training import checkpointer

            write = writer.write_safetensors
            checkpointer.free_memory, writer._copy_in_place = lambda: 1000, None
            writer.write_safetensors = lambda *given: time.sleep(0.5) or write(*given)
    """
    options = ["checkpoint.every=2", "checkpoint.keep=3", *local_plugin(tmp_path, "short", body)]
    whole = train(meaning, tmp_path / "whole", *options).dir
    assert capfd.readouterr().err.count("training waits while each checkpoint is written") == 1
    plain = train(meaning, tmp_path / "plain", *options[:2]).dir
    assert_identical(whole, plain)
    saved = (
        load_file(run / "checkpoints/step-00000002/rank-00000.safetensors")
        for run in (whole, plain)
    )
    torch.testing.assert_close(*saved, atol=0, rtol=0)
