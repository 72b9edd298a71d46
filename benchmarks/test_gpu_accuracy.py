"""Default training on ESC-10, once for each fold, on our kernels and on stock layers."""

import statistics
import time

from device_timing import needs_gpu

import dcasefast

pytestmark = needs_gpu


def test_esc10(record, real_data, tmp_path):
    data = real_data / "esc10"

    def cross_validate(fused):
        start, folds = time.perf_counter(), []
        for fold in range(1, 5):
            options = {"valid_fold": fold, "fused": fused, "features": tmp_path / "features"}
            result = dcasefast.train(
                data / "audio", data / "meta.csv", tmp_path / f"{fused}{fold}", **options
            )
            folds.append(result.metrics["accuracy"])
        return time.perf_counter() - start, {"accuracy": statistics.mean(folds), "folds": folds}

    (seconds, ours), (stock_seconds, stock) = cross_validate(True), cross_validate(False)
    lost = 100 * (stock["accuracy"] - ours["accuracy"])
    record("ESC-10, four folds, fused", seconds, **ours, points_lost=lost)
    record("ESC-10, four folds, stock", stock_seconds, **stock)
