"""The metric values from papers that ship with the package, for display beside a user's results."""

import io

import pandas as pd

from m2fpa_bench.dataset.pose import get_protocols_directory


def load_published_table(name: str) -> pd.DataFrame:
    """Load a table of published metric values, in percent, from the directory of the shipped protocols.

    Args:
        name: One of the following.
            `table4`: Rank-1 on M2FPA, from its paper. We assume that these are at pitch 0, and fused: the mean of the
            similarities of the original and of the frontalized images.
            `table5`: Verification on LFW, from the same paper.
            `multipie`: Rank-1 by yaw on Multi-PIE. Each row's `source` is the poster of Zhao et al.'s PIM (CVPR 2018),
            or Tu et al.'s "Joint Face Image Restoration and Frontalization for Recognition" (TCSVT 2021).
    """
    contents = (get_protocols_directory() / f"{name}.csv").read_bytes()
    return pd.read_csv(io.BytesIO(contents))
