"""Which files are videos. `video_reader` decodes them, and is the only module that imports PyAV."""

_CONTAINER_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".mxf", ".dav", ".dv", ".ivf", ".y4m"),
)
# A codec's raw output, without a container.
_ELEMENTARY_STREAM_SUFFIXES = (".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".obu")
VIDEO_SUFFIXES = _CONTAINER_SUFFIXES + _ELEMENTARY_STREAM_SUFFIXES


def is_video(path: str) -> bool:
    """Return whether `path` has a video suffix, in any letter case."""
    return path.lower().endswith(VIDEO_SUFFIXES)
