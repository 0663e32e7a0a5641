"""Detecting the video part of a live photo, which a phone saves as a still image and a short video of the same name."""

import re

_STILL_PATH = re.compile(r"(.*?)(?:-edited)?\.(?:heic|heif|jpe?g)")
_VIDEO_PATH = re.compile(r"(.*?)(?:_hevc|\.heic|\.jpe?g)?\.(?:mov|mp4)")
# Phones and their exporters name a file by a counter, a date or a UUID. Apple marks an edited copy with an E.
_PHONE_FILE_NAME = re.compile(
    r"(?:^|/)(?:(?:img|mvimg|pxl)_e?\d|\d{8}[_-]\d{6}|\d{4}-\d\d-\d\d|[0-9a-f]{8}-[0-9a-f]{4}-)[^/]*$"
)
_EDITED_COPY_MARK = re.compile(r"(?<=img_)e(?=\d[^/]*$)")


def _parse_shared_stem(path: str, pattern: re.Pattern[str]) -> str:
    """Return the part of `path` that both files of a live photo share, or "" if `pattern` does not match."""
    match = pattern.fullmatch(path.lower())
    return _EDITED_COPY_MARK.sub("", match[1]) if match else ""


def _find_phone_still_stems(image_paths: list[str]) -> set[str]:
    """Return the stems of the stills that a phone saved. A user's own `1.jpg` and `1.mp4` are not a live photo.

    A still counts as a phone's if it is a HEIC or HEIF file, or if its name matches `_PHONE_FILE_NAME`.
    """
    stems = set()
    for path in image_paths:
        shared_stem = _parse_shared_stem(path, _STILL_PATH)
        if shared_stem and (path.lower().endswith((".heic", ".heif")) or _PHONE_FILE_NAME.search(shared_stem)):
            stems.add(shared_stem)
    return stems


def exclude_live_photo_videos(video_paths: list[str], image_paths: list[str]) -> list[str]:
    """Return those `video_paths` that do not form a live photo with one of `image_paths`."""
    if not video_paths:
        return []
    still_stems = _find_phone_still_stems(image_paths)
    return [path for path in video_paths if _parse_shared_stem(path, _VIDEO_PATH) not in still_stems]
