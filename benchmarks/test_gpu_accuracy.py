"""Default training on ESC-10, once for each fold, on our kernels and on stock layers."""

import statistics
import time

import pytest
from device_timing import needs_gpu

import dcasefast

pytestmark = needs_gpu


@pytest.mark.parametrize("fused", [True, False])
def test_esc10(record, real_data, tmp_path, fused):
    data = real_data / "esc10"
    start, accuracies = time.perf_counter(), []
    for fold in range(1, 5):
        options = {"valid_fold": fold, "fused": fused, "features": tmp_path / "features"}
        result = dcasefast.train(data / "audio", data / "meta.csv", tmp_path / str(fold), **options)
        accuracies.append(result.metrics["accuracy"])
    case = f"ESC-10, four folds, {'fused' if fused else 'stock'}"
    record(case, time.perf_counter() - start, accuracy=statistics.mean(accuracies), folds=accuracies)
