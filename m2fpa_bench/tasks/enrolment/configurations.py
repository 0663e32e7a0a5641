"""The ways of enrolling a person that the enrolment task compares. A result names each in its column `scoring`.

A view is one gallery image of a person. The template says how several are combined: by their highest score (`max`), or
by the mean of their embeddings (`mean`).
"""

from typing import NamedTuple

from m2fpa_bench.tasks.identification.search import MAX_TEMPLATE, MEAN_TEMPLATE


class EnrolmentConfiguration(NamedTuple):
    """The number of views of each person, and their template."""

    view_count: int
    template: str


SINGLE_VIEW_SCORING = "1-view"
CONFIGURATIONS_BY_SCORING = {
    SINGLE_VIEW_SCORING: EnrolmentConfiguration(1, MAX_TEMPLATE),
    "3-views-max": EnrolmentConfiguration(3, MAX_TEMPLATE),
    "3-views-mean": EnrolmentConfiguration(3, MEAN_TEMPLATE),
    "5-views-max": EnrolmentConfiguration(5, MAX_TEMPLATE),
    "5-views-mean": EnrolmentConfiguration(5, MEAN_TEMPLATE),
}
VIEW_COUNTS = sorted({configuration.view_count for configuration in CONFIGURATIONS_BY_SCORING.values()})
