"""Published Rank-1 values on M2FPA and Multi-PIE, which `compare` shows beside results of the same protocol.

A view holds the results that a comparison shows. `fused` scores average the similarities of the original and of the
frontalized images.
"""

import pandas as pd

from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.reporting.published import load_published_table
from m2fpa_bench.results.reporting.view import ReportView

_M2FPA_PROTOCOL = "m2fpa"
_PUBLISHED_PITCH = 0.0


def load_published_rank1(view: ReportView) -> pd.DataFrame | None:
    """Return the published Rank-1 by yaw at pitch 0, in the format that `read_cited_figures` returns.

    It is None if a result of `view` deviates from its protocol, and empty if that protocol has no published values.
    """
    if not all(result.summary.is_comparable(_PUBLISHED_PITCH) for result in view.results):
        return None
    protocol = view.results[0].summary.data.protocol
    if protocol == _M2FPA_PROTOCOL:
        return _load_m2fpa_rank1([entry.recognizer for entry in view.entries])
    return _load_multipie_rank1(protocol)


def _load_m2fpa_rank1(recognizers: list[str]) -> pd.DataFrame:
    """Return the paper's table 4 for its full model, without ablations, under `recognizers`."""
    rows = load_published_table("table4").query("method == 'full'").rename(columns={"published": "value"})
    rows = rows[rows.recognizer.isin(recognizers)]
    return rows.assign(method="M2FPA's GAN, fused", source="its paper", metric=RANK1.name, pitch=_PUBLISHED_PITCH)


def _load_multipie_rank1(protocol: str) -> pd.DataFrame:
    """Return the values of the Multi-PIE `protocol`, or no rows for another. They name no recognizer."""
    rows = load_published_table("multipie").melt(["protocol", "method", "source"], var_name="yaw")
    rows = rows[rows.protocol == protocol].dropna().astype({"yaw": float})
    return rows.assign(recognizer="", metric=RANK1.name, pitch=_PUBLISHED_PITCH)
