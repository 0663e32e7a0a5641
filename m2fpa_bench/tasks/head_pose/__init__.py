"""The head pose task: an estimator's yaw, pitch and roll against a dataset's labels."""

from m2fpa_bench.tasks.head_pose.task import HeadPose

__all__ = ["HeadPose"]
