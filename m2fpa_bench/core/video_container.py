"""Detecting a truncated video file from the byte counts in its container.

A stated duration cannot serve: it may include audio, an edit list or a start offset.
"""

import os
import re
from typing import BinaryIO

# The EBML header's id, then the Segment element's id. The group starts with the segment's variable-length size.
_MATROSKA_SEGMENT = re.compile(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67([^\0].{7})", re.DOTALL)
_MP4_MEDIA_BOXES = (b"mdat", b"moof", b"moov")
_MAX_MP4_BOX_COUNT = 1_000_000
# A writer that cannot seek leaves this in place of a RIFF size.
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF


def _parse_matroska_size(segment: re.Match[bytes]) -> int:
    """Return the offset at which the segment ends, or 0 for a live stream, whose size has all bits set."""
    # The number of leading zero bits in the first byte, plus one, is the length of the size in bytes.
    byte_count = 9 - segment[1][0].bit_length()
    mask = (1 << 7 * byte_count) - 1
    size = int.from_bytes(segment[1][:byte_count]) & mask
    return 0 if size == mask else segment.start(1) + byte_count + size


def _read_mp4_size(file: BinaryIO, file_size: int) -> int:
    """Return the offset at which the last box of media ends. Phones append data of their own after it."""
    offset = 0
    media_end = 0
    for _ in range(_MAX_MP4_BOX_COUNT):
        file.seek(offset)
        header = file.read(16)
        box_size = int.from_bytes(header[:4])
        # A size of 1 means that a 64-bit size follows the box's type.
        if box_size == 1:
            box_size = int.from_bytes(header[8:])
        offset += box_size
        if header[4:8] in _MP4_MEDIA_BOXES:
            media_end = offset
        if box_size < 8 or offset >= file_size:
            break
    return media_end


def is_truncated(file: BinaryIO) -> bool:
    """Whether an MP4, QuickTime, Matroska or AVI `file` has fewer bytes than it declares. Others declare no size."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(256)
    if header[4:8] == b"ftyp":
        return _read_mp4_size(file, file_size) > file_size
    if header.startswith(b"RIFF"):
        # AVI. The declared size excludes the first 8 bytes.
        return file_size - 8 < int.from_bytes(header[4:8], "little") < _UNKNOWN_RIFF_SIZE
    segment = _MATROSKA_SEGMENT.match(header)
    return segment is not None and _parse_matroska_size(segment) > file_size
