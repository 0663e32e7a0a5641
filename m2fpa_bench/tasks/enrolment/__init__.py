"""The enrolment task: identification with one, three and five gallery images of each person, on the same probes."""

from m2fpa_bench.tasks.enrolment.task import Enrolment

__all__ = ["Enrolment"]
