"""One output directory of `reproduce` holds results of one dataset."""

import json
from pathlib import Path

import pandas as pd
import pytest

from m2fpa_bench.baselines.ablation import Table4Record, reproduce_table4
from m2fpa_bench.baselines.benchmark import reproduce_benchmark
from m2fpa_bench.baselines.benchmark.run import BenchmarkRecord
from m2fpa_bench.baselines.reproduction import ReproductionContext
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.prepare import prepare
from tests.support import write_random_image

RECOGNIZERS = ["demo-ir"]
OPTIONS = {"scale": "ci", "recognizers": RECOGNIZERS}


def prepare_subjects(training_subjects, test_subjects):
    rows = []
    for subject in [*training_subjects, *test_subjects]:
        for yaw, test_role in [(0, "gallery"), (30, "probe")]:
            path = f"{subject}-{yaw}.png"
            write_random_image(Path(path), 100 * subject + yaw)
            rows.append((path, subject, yaw, "train" if subject in training_subjects else test_role))
    pd.DataFrame(rows, columns=["path", "subject", "yaw", "role"]).to_csv("subjects.csv", index=False)
    prepare("subjects.csv", landmarks="none", parser="landmarks", size=64, workers=1)


def initialize_reproduction(record_class, directory_name):
    context = ReproductionContext(record_class, Path(directory_name), "ci", "prepared", RECOGNIZERS)
    context.initialize_output_directory(steps=None, batch_size=None, seed=0, synthetic_set=None)


@pytest.mark.parametrize(
    ("training_subjects", "test_subjects"), [([1, 2], [5, 6]), ([5, 6], [3, 4])], ids=["test", "training"]
)
def test_table4_rejects_prepared_set_with_other_subjects(training_subjects, test_subjects):
    prepare_subjects([1, 2], [3, 4])
    initialize_reproduction(Table4Record, "table4")
    # The same data is accepted again.
    initialize_reproduction(Table4Record, "table4")
    prepare_subjects(training_subjects, test_subjects)
    with pytest.raises(UserError, match="has other images or labels"):
        reproduce_table4("prepared", **OPTIONS)


def test_benchmark_rejects_prepared_set_with_other_subjects():
    prepare_subjects([1, 2], [3, 4])
    reproduce_benchmark("prepared", methods="warp3d", **OPTIONS)
    prepare_subjects([1, 2], [5, 6])
    with pytest.raises(UserError, match="has other images or labels"):
        reproduce_benchmark("prepared", methods="warp3d", **OPTIONS)


def test_benchmark_of_format_1_rejects_results_of_other_subjects():
    """A record of format 1 has no hash of the data, so the results themselves are compared."""
    prepare_subjects([1, 2], [3, 4])
    initialize_reproduction(BenchmarkRecord, "benchmark")
    evaluate(out="benchmark/hpen/identification", recognizers=RECOGNIZERS)
    record_path = Path("benchmark/benchmark.json")
    record = json.loads(record_path.read_text())
    del record["data"]
    record_path.write_text(json.dumps(record | {"format": 1}))
    prepare_subjects([1, 2], [5, 6])
    with pytest.raises(UserError, match="scored on different images"):
        reproduce_benchmark("prepared", methods="warp3d", **OPTIONS)
