import pytest
import torch

import cute_kernels as ck
from tests.rows.support import LAYOUTS, assert_same, fresh, label
from tests.support import BF16, FP16, FP32

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("column_major", [False, True])]


def assert_padded(x, multiple, column_major):
    result, rows = ck.pad_rows(x, multiple, column_major), x.shape[-2]
    assert result.shape == (*x.shape[:-2], rows + -rows % multiple, x.shape[-1])
    assert (result.mT if column_major else result).is_contiguous() and result.data_ptr() != x.data_ptr()
    assert_same(result[..., :rows, :], x)
    assert not result[..., rows:, :].float().any()


@pytest.mark.parametrize(
    ("shape", "dtype", "multiple"),
    [
        ((301, 512), BF16, 8),
        ((301, 515), FP16, 4),
        ((4099, 4104), BF16, 16),
        ((256, 200), BF16, 4),
        ((1, 4096), BF16, 4),
        ((13, 32), FP32, 4),
        ((7, 1), FP32, 4),
        ((8, 3), FP32, 4),
        ((2, 3, 150, 272), torch.float8_e4m3fn, 16),
        ((70, 66), torch.int64, 3),
    ],
    ids=label,
)
def test_pad_rows(shape, dtype, multiple, column_major):
    assert_padded(fresh(*shape, dtype=dtype, scale=20), multiple, column_major)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, column_major):
    assert_padded(LAYOUTS[layout](fresh(70, 136)), 16, column_major)
