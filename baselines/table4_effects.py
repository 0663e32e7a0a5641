"""The effect of each loss in Table 4: the identity and sharpness of each arm's faces, tested against the full model's.

An arm is the M2FPA paper's GAN trained without some of its losses, and the full model is the arm with all of them. `ip`
is the identity loss, and `adv1` and `adv2` are the adversarial ones. The index level `method` holds the arm's name.

Each metric compares a generated face with the true frontal image. Identity is the cosine similarity of a recognizer's
embeddings, and sharpness is the ratio of their Laplacians' standard deviations, so 1 is ideal.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
from scipy.stats import ttest_rel

from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY, L1, SHARPNESS, SSIM
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring

from .table4_arms import FULL_ARM

# The paper's findings: each of these arms is lower than the full model in its metric.
_EXPECTED_DROPS = {"without-ip": IDENTITY_SIMILARITY, "without-adv1-adv2": SHARPNESS}
_METRICS = (IDENTITY_SIMILARITY, SHARPNESS, SSIM, L1)
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class LossEffect:
    """An arm's mean of a metric beside the full model's, with the p-value of a two-sided paired t-test by subject."""

    arm: str
    metric: Metric
    arm_mean: float
    full_mean: float
    p_value: float
    subject_count: int

    @property
    def is_significant_drop(self) -> bool:
        """Whether the arm's mean is lower than the full model's, with statistical significance."""
        return self.arm_mean < self.full_mean and self.p_value < _SIGNIFICANCE_LEVEL

    def format_sentence(self) -> str:
        """Return the comparison as one sentence for the terminal."""
        conclusion = "significantly lower" if self.is_significant_drop else "not significantly lower"
        return (
            f"{self.arm}: {self.metric.label.lower()} is {self.arm_mean:.3f} against the full model's "
            f"{self.full_mean:.3f}, {conclusion} (p = {self.p_value:.2g}, {self.subject_count} subjects)."
        )


def compute_subject_means(results_by_arm: Mapping[str, Result]) -> pd.DataFrame:
    """Return the metrics of the generated faces, averaged for each arm and subject, which index the rows.

    Identity is the last recognizer's, since the first one serves the identity loss.
    """
    means_by_arm = {}
    for arm, result in results_by_arm.items():
        # `result.methods` maps (recognizer, scoring) to a table with one row for each probe, or test image. The scoring
        # `GENERATED` is that of the generated faces.
        probes = result.methods[result.summary.recognizers[-1].name, Scoring.GENERATED]
        means_by_arm[arm] = probes.reindex(columns=[metric.name for metric in _METRICS]).groupby(probes.subject).mean()
    return pd.concat(means_by_arm, names=["method"])


def compute_effects(subject_means: pd.DataFrame) -> list[LossEffect]:
    """Test each of the paper's findings on `subject_means`, as `compute_subject_means` returns them."""
    effects = []
    for arm, metric in _EXPECTED_DROPS.items():
        pairs = subject_means[metric.name].unstack("method")[[arm, FULL_ARM]].dropna()
        p_value = float(ttest_rel(pairs[arm], pairs[FULL_ARM]).pvalue)
        effects.append(LossEffect(arm, metric, pairs[arm].mean(), pairs[FULL_ARM].mean(), p_value, len(pairs)))
    return effects


def create_faces_table(subject_means: pd.DataFrame, recognizer: str, caveat: str) -> Table:
    """Return the table of each arm's means. `recognizer` names the one whose identity they hold."""
    values = subject_means.groupby("method", sort=False).mean()
    values.columns = [metric.heading for metric in _METRICS]
    note = f"Against the true frontal image. Identity is {recognizer}'s cosine similarity; a sharpness of 1 is ideal."
    digits = [metric.digits for metric in _METRICS]
    return Table("faces", "Table 4: the generated faces", values, digits=digits, note=f"{note} {caveat}".strip())
