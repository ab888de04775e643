"""Ranks as processes of a gloo group on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys

import numpy as np
import torch
import torch.distributed as dist

import kernellang as kl
import kernellang.collectives as ncc
from kernellang.runtime import process_group
from tests.collectives.kernels import everyone, shards, summed

process_group.PASSED_SECONDS = 0.2
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=3)
xs = shards(3, (1100, 1024))


def failure(*args):
    try:
        summed(*args)
    except kl.KernelError as error:
        return error.finding


for _ in range(3):
    np.testing.assert_array_equal(summed[2](xs[rank], everyone(3)), sum(xs))
apart = summed(torch.from_numpy(xs[rank]), ncc.ReplicaGroup([[0], [1, 2]]))
np.testing.assert_array_equal(apart.numpy(), xs[1] + xs[2] if rank else xs[0])
assert kl.check(summed, xs[rank], everyone(3)) == []

mismatch = failure(xs[rank][: 4 + (rank == 2)], everyone(3))
assert mismatch.code == "deadlock" and "rank 2 is waiting in ncc.all_reduce of float32[5" in mismatch.message
assert {note.file for note in mismatch.notes} == {summed.func.__code__.co_filename}

unmatched = failure(xs[rank], ncc.ReplicaGroup([[0], [1], [2]] if rank else [[0, 1], [2]]))
assert unmatched is None if rank else "rank 1 has run summed without meeting it" in unmatched.message
dist.barrier()

failed = failure(xs[rank], everyone(3) if rank else None)
assert failed.code == ("deadlock" if rank else "illegal-operand") and "must be a ReplicaGroup" in failed.message
dist.barrier()
np.testing.assert_array_equal(summed(xs[rank], everyone(3)), sum(xs))
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_plain_launches_meet_over_the_group_and_never_hang(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, script, str(rank), (tmp_path / "store").as_uri()] for rank in range(3))
    processes = [subprocess.Popen(each, env=environment, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        errors = [process.communicate(timeout=180)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0], "\n".join(errors)
