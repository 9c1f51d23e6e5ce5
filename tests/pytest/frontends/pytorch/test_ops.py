"""Ops that torch-mlir lowers incorrectly or not at all give eager PyTorch's results."""

from math import inf, nan

import pytest
import torch
from torch_modules import FunctionModule, check_expressions

import xdsl_shard
from xdsl_shard.errors import RunError

torch.manual_seed(0)
SPECIAL = torch.tensor([[1, nan, 3, nan, 2], [-inf, 0, inf, -2.5, inf], [nan, 7.5, -0.5, 1, -1]])
FINITE = torch.tensor([[2, 1, -2, 3, 0.1], [4, -3, 2, 2, -1], [1, -2, 0, 0.1, 5]])
BYTES = torch.tensor([[200, 1, 255, 128, 0], [127, 77, 254, 3, 129], [9, 250, 16, 100, 201]])


def test_uint8():
    check_expressions(
        """
        x + 1, x * 2, x - y, -x, ~x, x * y, x + 0.5, x / y, x // y, x % y, x >> 1, x << 1, x ** 2
        x > y, x >= 128, x == 200, x.maximum(y), x.clamp(10, 220), x.abs(), x + y.to(torch.int8)
        x.float(), x.long(), x.bool(), x.to(torch.int8), (x.long() * 3).byte(), (x / 2).byte()
        x.sum(), x.sum(0, dtype=torch.uint8), x.cumsum(1), x.amax(0), x.argmin(1), x.any(1)
        x.sort(dim=1, stable=True)
        x, x.T, torch.cat([x, y]), torch.where(x > 9, x, 255), F.pad(x, (1, 1), value=200)
        x + torch.tensor([250, 1, 2, 3, 4], dtype=torch.uint8), torch.full_like(x, 255), x @ y.T
        """,
        x=BYTES.byte(),
        y=BYTES.flip(0).clamp(min=1).byte(),
    )


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wider_unsigned_types(dtype):
    check_expressions(
        "x, x.T, x * x, x.double(), x.long(), x.bool(), x == x[0], x.byte(), (-x.long()).to(x.dtype)",
        x=(BYTES - 100).to(dtype),
    )


def test_nan_in_comparisons_and_ordering():
    check_expressions(
        """
        x.argmax(), x.argmax(1), x.argmin(-1), x.argmin(0, keepdim=True), x.max(), x.amin(1)
        x.max(1)
        x.min(0)
        x.sort(dim=1, stable=True)
        x.sort(dim=-1, descending=True, stable=True)
        x.topk(2).values, x.topk(4, largest=False).values, x.argsort(dim=0, stable=True)
        x.maximum(y), y.maximum(x), x.minimum(y), y.minimum(x), x.fmax(y), y.fmin(x)
        x.clamp(0, 1), x.clamp(min=y), y.clamp(max=x), x.clamp(y, y + 1), x.relu(), x.sign()
        x.cummax(1)
        x.cummin(0)
        x.median(1).values, x.kthvalue(2, 0).values, x.isclose(y), x.logaddexp(y)
        x != y, x.bool(), x.isfinite(), x.nan_to_num(), y.copysign(-y)
        """,
        x=SPECIAL,
        y=FINITE,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_intermediates_are_float32(dtype):
    check_expressions(
        """
        x.mean(), x.mean(0), x.var(), x.std(1), x.sum(0), x.norm(), x.square().mean(-1)
        x.flatten().softmax(0) * 1000, x.log_softmax(0), x.logsumexp(0), x.cumsum(0)
        F.layer_norm(x, x.shape), F.rms_norm(x, x.shape), F.normalize(x * 100, dim=0)
        F.avg_pool2d(x[None], 256), F.adaptive_avg_pool2d(x[None], 1), F.mse_loss(x, x.T)
        x * 1000 / 100000, x / 1000 * 100000, F.gelu(x), x.sigmoid()
        F.rms_norm(x[:4] * 400, [512], x[0]), F.rms_norm(x[:4] / 100, [512])
        """,
        x=(torch.rand(512, 512) + 0.25).to(dtype),
    )


def test_division_and_powers():
    check_expressions(
        """
        i // j, i % j, i.fmod(j), i.div(j, rounding_mode="trunc"), i // -7, 100 // j, i / j
        j.scatter_reduce(0, j % 3, j * 3, "mean"), j.copysign(-j)
        -i, j ** 3, j ** 0, 2 ** j.abs(), j.int() ** j.int().flip(0)
        torch.tensor(0.1) < 0, torch.full((), 0.1) > 0
        x // y, x % y, x.fmod(y), y // x, y.fmod(x), y // 0.1, 2 / y, (y * 1e9).fmod(7)
        """,
        i=(BYTES - 128) * (2**55 + 12345),
        j=(BYTES % 7 - 4) | 1,
        x=SPECIAL,
        y=FINITE,
    )


def test_bool_arithmetic():
    check_expressions(
        """
        a + b, a * b, a + 1, a * 2.5, a > b, a <= b, a == 1, a.maximum(b), a ^ b, a & True, ~a
        a.sum(), a.cumsum(1), a.amax(1), a.amin(0), a.all(1), a.prod(0), a.float().mean(), a.exp()
        a.max(1)
        a.index_put((b[0].long(),), a[0], accumulate=True), a.scatter_add(1, b.long(), a)
        a.sort(dim=1, stable=True)
        torch.where(a, b, 2), a.to(torch.int8) - b.to(torch.int8), torch.cat([a, b.int()])
        """,
        a=BYTES > 100,
        b=BYTES % 2 == 0,
    )


def test_max_pooling():
    check_expressions(
        """
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        F.max_pool1d(x[0], 2, 1, 1, dilation=2), F.max_pool3d(x[None], 2)
        F.adaptive_max_pool2d(x, (2, 3), return_indices=True)
        """,
        x=torch.stack([SPECIAL, FINITE]),
    )


def test_integer_pooling_scans_and_interpolation():
    check_expressions(
        """
        F.max_pool2d(i[None], 2), F.max_pool2d(i[None].byte(), 2), 1 << (i % 8)
        (x * 1000).logcumsumexp(1), F.interpolate(x[None, None].double(), (4, 6), mode="bicubic").float()
        """,
        i=BYTES,
        x=FINITE,
    )


def test_negative_indices():
    check_expressions(
        """
        x[i], x[:, j], x[i, j], x.take(j), x.roll(-1, -1), x[-1, -3:], x.index_fill(1, j, 9)
        x.index_put((i,), x[:2] * 2), x.index_put((i, j), x[0, :2], accumulate=True)
        torch.ops.aten.index_put(x, [None, j], x[:, :2] + 1), x.index_put((i.int(),), x[0, 0])
        x.index_put((i[[0, 0]],), x[:2], accumulate=True), x.put(j, x[0, :2])
        x.scatter_add(-1, (j + 5)[None], x), x.scatter_reduce(-2, (i + 1)[None], x, "amax")
        x.roll(7), x.roll((-4, 11), (0, -1)), F.pad(x, (-1, 2, 1, -2), value=7)
        """,
        x=FINITE,
        i=torch.tensor([-1, 0]),
        j=torch.tensor([-5, -2]),
    )


def test_index_below_the_negative_range_is_an_error():
    function = FunctionModule(lambda x, i: x.index_put((i,), x[0]))
    module, _ = xdsl_shard.from_torch(function, (FINITE, torch.tensor([0])))
    with pytest.raises(RunError, match="out of bounds"):
        xdsl_shard.compile(module)(FINITE, torch.tensor([-4]))


def test_boolean_masks():
    check_expressions(
        """
        x.index_put((x > 0,), x[0, 0]), x.index_put((x[:, 0] > 1,), x[2], accumulate=True)
        torch.ops.aten.index_put(x, [None, x[0] > 0], x[:, :1])
        x.index_put((x < 0,), x[0, :4])
        x.masked_scatter(x > 1, -x)
        """,
        x=FINITE,
    )


def test_selection_by_mask():
    check_expressions(
        """
        x[x > 0], x[x > 0].sum(), x[x[:, 0] > 1], x.masked_select(x < 0), x.nonzero()
        """,
        x=FINITE,
    )
