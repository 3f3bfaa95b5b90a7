"""The matrix product at each kind of tiling, with sizes that leave ragged edges."""

import pytest
import torch

from headway.backends.torch.device import open_device
from headway.backends.torch.kernels.linear import linear


@pytest.mark.parametrize(("rows", "count"), [(4, 3), (32, 17), (64, 64), (256, 130)])
@pytest.mark.parametrize(("k_splits", "activation"), [(1, None), (2, None), (1, "silu")])
def test_it_writes_the_rows_in_use_and_no_others(rows, count, k_splits, activation, device):
    device = open_device(device)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 288, generator=generator).half().to(device.torch_device)
    weight = (torch.randn(274, 288, generator=generator) / 17).half().to(device.torch_device)
    expected = x[:count].double() @ weight.double().T
    if activation:
        expected = torch.nn.functional.silu(expected[:, 0::2]) * expected[:, 1::2]
    x[count:] = torch.nan
    out = torch.full((k_splits, rows, expected.shape[1]), torch.inf, device=device.torch_device)
    num_rows = torch.tensor([count], dtype=torch.int32, device=device.torch_device)

    linear(out, x, weight, num_rows, device, activation=activation)

    torch.testing.assert_close(out[:, :count].sum(0).double(), expected, atol=1e-4, rtol=1e-4)
    assert out[:, count:].isposinf().all()
