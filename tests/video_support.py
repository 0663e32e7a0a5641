"""Encoding small test videos with PyAV, and rewriting their packets."""

from pathlib import Path

import av
import numpy as np

_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "18", "g": "50", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "crf": "10", "x265-params": "log-level=none:pools=none"},
}


def _choose_pixel_format(encoder, is_10_bit):
    if is_10_bit:
        return "yuv420p10le"
    return "yuvj420p" if encoder == "mjpeg" else "yuv420p"


def write_video(path, frames, rate=25, encoder="libx264", container_format=None, configure=None, audio_seconds=0):
    """Encode RGB `frames` (uint8, or uint16 for 10 bits) and return `path`. `configure` may change the stream."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = list(frames)
    is_10_bit = frames[0].dtype == np.uint16
    options = {"movflags": "faststart"} if path.suffix.lower() == ".mp4" else {}
    with av.open(path, "w", container_format, options) as container:
        stream = container.add_stream(encoder, rate, dict(_ENCODER_OPTIONS.get(encoder, {"b": "2M"})))
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = _choose_pixel_format(encoder, is_10_bit)
        context.thread_count = 1
        if configure:
            configure(stream)
        if audio_seconds:
            _write_silence(container, audio_seconds)
        colorspace = {1: "ITU709", 9: "BT2020"}.get(context.colorspace, "ITU601")
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb48le" if is_10_bit else "rgb24")
            color_range = "JPEG" if encoder == "mjpeg" else "MPEG"
            frame = frame.reformat(format=context.pix_fmt, dst_colorspace=colorspace, dst_color_range=color_range)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_tagged_video(path, frames, primaries, transfer, colorspace):
    """Encode `frames` as HEVC with the colour tags of ITU-T H.273, and return `path`."""

    def set_color_tags(stream):
        stream.codec_context.color_primaries = primaries
        stream.codec_context.color_trc = transfer
        stream.codec_context.colorspace = colorspace

    return write_video(path, frames, encoder="libx265", configure=set_color_tags)


def _write_silence(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate = 8000
    frame.pts = 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def shift_timestamps(source_path, output_path, get_offset_seconds):
    """Copy a video's packets, adding `get_offset_seconds(packet_index)` to their timestamps. Return `output_path`."""
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            offset = round(get_offset_seconds(index) / packet.time_base)
            packet.pts += offset
            packet.dts += offset
            packet.stream = stream
            output.mux(packet)
    return Path(output_path)


def encode_hdr(srgb_pixels, transfer):
    """Return uint8 sRGB as uint16 BT.2020 with the transfer 16 (PQ) or 18 (HLG), and white at 203 cd/m²."""
    signal = srgb_pixels / 255
    linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * linear @ to_bt2020.T
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        luminance = nits @ (0.2627, 0.6780, 0.0593) / 1000
        scene = nits / 1000 * np.maximum(luminance[..., None], 1e-9) ** (1 / 1.2 - 1)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return (65535 * signal).round().astype(np.uint16)


def create_color_chart():
    """Return (64, 96, 3) uint8: six patches, among them skin tones, all below the tone curve's knee."""
    colors = np.array([[(200, 150, 125), (120, 80, 60), (40, 40, 40)], [(60, 140, 70), (70, 90, 180), (190, 190, 190)]])
    return colors.repeat(32, axis=0).repeat(32, axis=1).astype(np.uint8)


def compute_chart_error(pixels):
    """Return the largest difference in levels from `create_color_chart` at the centres of its patches."""
    assert pixels.shape == (64, 96, 3)
    return abs(pixels.astype(int) - create_color_chart())[16::32, 16::32].max()
