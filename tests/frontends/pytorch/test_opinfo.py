"""A quick part of `python -m benchmarks.opinfo`: operators with many options, from each file of rules."""

import pytest

pytestmark = pytest.mark.torch
NAMES = """__getitem__ div.floor_rounding index_put scatter_reduce.mean var_mean sort cummax as_strided stft
    nn.functional.pad.reflect nn.functional.conv_transpose2d nn.functional.max_pool2d nn.functional.nll_loss
    nn.functional.interpolate.bicubic nn.functional.batch_norm fft.irfft2 linalg.solve lgamma erfinv"""


def test_samples_of_torchs_own_database_are_right_or_refused(torch):
    pytest.importorskip("expecttest")
    from benchmarks import opinfo

    verdicts = [
        (op.full_name, number, *opinfo.judge(op, sample))
        for op in opinfo.operators(NAMES.split(), torch.float32)
        for number, sample in opinfo.chosen_samples(op, torch.float32, 2, seed=0)
    ]
    assert [verdict for verdict in verdicts if verdict[2] in ("wrong", "crashed")] == []
    assert sum(verdict[2] == "right" for verdict in verdicts) >= 32
