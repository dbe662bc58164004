"""Writes small videos with PyAV, and decodes them from start to end for comparison."""

import os
import struct
from fractions import Fraction

import av
import numpy as np

os.environ.setdefault("SVT_LOG", "0")

FAST = {
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}
X265_QUIET = "log-level=none:pools=none:frame-threads=1"


def picture(number, size, seed=0):
    """Moving colours with sharp edges. No two frames are alike."""
    y, x = np.indices(size)
    rgb = np.stack([4 * x + 5 * number, 3 * y + 7 * number, 2 * (x + y) + 40 * seed], axis=-1)
    rgb[(x + 2 * number) // 8 % 4 + y // 8 % 3 == 0] = (255, 0, 255)
    return rgb.astype(np.uint8)


def write_video(
    path,
    codec="libx264",
    frames=24,
    size=(64, 96),
    options=None,
    *,
    pixel_format="yuv420p",
    rate=30,
    times=None,
    colour=None,
    container=None,
    audio=False,
    seed=0,
):
    """`times` are in frames at `rate`. `colour` sets attributes of the codec, such as its range."""
    options = FAST.get(codec, {}) | (options or {})
    if codec == "libx265":
        options["x265-params"] = f"{X265_QUIET}:{options.get('x265-params', '')}"
    with av.open(str(path), "w", options=container or {}) as file:
        sound = file.add_stream("aac", rate=8000) if audio else None
        stream = file.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width = size
        encoder.pix_fmt, encoder.thread_count = pixel_format, 1
        for name, value in (colour or {}).items():
            setattr(encoder, name, value)
        for number, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(picture(number, size, seed), format="rgb24")
            frame = frame.reformat(format=pixel_format)
            frame.pts, frame.time_base = time, Fraction(1, rate)
            file.mux(stream.encode(frame))
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 256), "f4"), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 256 * number
                file.mux(sound.encode(silence))
        file.mux(stream.encode())
    return path


def decode_all(path):
    """Every frame as N x 3 x H x W, and when each starts."""
    with av.open(str(path)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        frames = list(file.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
        return pixels.transpose(0, 3, 1, 2), [frame.time for frame in frames]


def remux(source, path, shift=0, skip=0, container=None):
    """Copies a video's packets without the first `skip`, and `shift` frames earlier."""
    with av.open(str(source)) as old, av.open(str(path), "w", options=container or {}) as new:
        template = old.streams.video[0]
        if hasattr(new, "add_stream_from_template"):
            stream = new.add_stream_from_template(template, opaque=True)
        else:
            stream = new.add_stream(template=template)
        ticks = round(shift / template.average_rate / template.time_base)
        for packet in [packet for packet in old.demux(template) if packet.size][skip:]:
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            new.mux(packet)
    return path


def rotate(path, turns):
    """Sets an MP4's display matrix to some quarter turns anticlockwise, as a phone does."""
    cosine, sine = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    data = bytearray(path.read_bytes())
    matrix = (cosine << 16, -sine << 16, 0, sine << 16, cosine << 16)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)
    return path


def packets(path):
    """The position and size of each of an MP4's video packets."""
    with av.open(str(path)) as file:
        return [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]


H264 = {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0"}
H264_OPEN = {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
HEVC_OPEN = {"x265-params": "keyint=10:min-keyint=10:bframes=3:b-adapt=0:open-gop=1"}
HEVC = {"x265-params": "keyint=10:min-keyint=10:bframes=3:b-adapt=0:open-gop=0"}
MPEG = {"g": "9", "bf": "2"}
GROUPS = {"g": "8"}
UNEVEN = [n + n * n // 9 for n in range(24)]
BT_709, FULL_RANGE = {"colorspace": 1}, {"color_range": 2}

# The arguments of `write_video` for each kind of file.
KINDS = {
    "av1-lerobot.mp4": {"codec": "libsvtav1", "options": {"g": "2"}},
    "av1.mkv": {"codec": "libsvtav1", "options": GROUPS},
    "av1-10-bit.mp4": {"codec": "libsvtav1", "options": GROUPS, "pixel_format": "yuv420p10le"},
    "av1-full-range.mp4": {"codec": "libsvtav1", "options": GROUPS, "colour": FULL_RANGE},
    "h264.mp4": {"options": H264},
    "h264-audio.mov": {"options": H264, "audio": True},
    "h264-audio.mkv": {"options": H264, "audio": True},
    "h264.avi": {"options": H264, "audio": True},
    "h264-plain.avi": {"options": {"g": "8", "bf": "0"}},
    "h264.ts": {"options": H264},
    "h264-open.mp4": {"options": H264_OPEN, "frames": 44},
    "h264-stripes.mp4": {"options": {"x264-params": "keyint=6:intra-refresh=1:bframes=0"}},
    "h264-fragments.mp4": {"options": H264, "container": {"movflags": "frag_keyframe+empty_moov"}},
    "h264-no-edits.mp4": {"options": H264, "container": {"use_editlist": "0"}},
    "h264-uneven.mp4": {"options": H264, "times": UNEVEN},
    "h264-709.mp4": {"options": H264, "colour": BT_709},
    "h264-709-full-range.mp4": {"options": H264, "colour": BT_709 | FULL_RANGE},
    "h264-2020.mp4": {"options": H264, "colour": {"colorspace": 9}},
    "h264-narrow.mp4": {"options": H264, "size": (50, 70)},
    "h264-422.mp4": {"options": H264, "pixel_format": "yuv422p"},
    "h264-444.mp4": {"options": H264, "pixel_format": "yuv444p", "size": (45, 67)},
    "hevc.mp4": {"codec": "libx265", "options": HEVC},
    "hevc-open.mp4": {"codec": "libx265", "options": HEVC_OPEN, "frames": 44},
    "hevc-open.mkv": {"codec": "libx265", "options": HEVC_OPEN},
    "hevc-10-bit.mp4": {"codec": "libx265", "options": HEVC, "pixel_format": "yuv420p10le"},
    "vp8.webm": {"codec": "libvpx", "options": GROUPS},
    "vp9.webm": {"codec": "libvpx-vp9", "options": GROUPS},
    "vp9-uneven.webm": {"codec": "libvpx-vp9", "options": GROUPS, "times": UNEVEN},
    "vp9-odd-height.mp4": {"codec": "libvpx-vp9", "options": GROUPS, "size": (45, 67)},
    "vp9-odd-width.mp4": {"codec": "libvpx-vp9", "options": GROUPS, "size": (46, 67)},
    "mpeg4.mp4": {"codec": "mpeg4", "options": MPEG},
    "mpeg4.avi": {"codec": "mpeg4", "options": MPEG},
    "mpeg4-plain.avi": {"codec": "mpeg4", "options": GROUPS},
    "mjpeg.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p"},
}


def write_kinds(folder):
    """One file of every kind, and some that were cut or turned afterwards."""
    paths = [write_video(folder / name, **arguments) for name, arguments in KINDS.items()]
    for source in ("h264.mp4", "hevc-open.mp4"):
        paths += [remux(folder / source, folder / f"edited-{n}-{source}", shift=n) for n in (3, 13)]
    for turns in (1, 2, 3):
        paths.append(rotate(remux(folder / "h264.mp4", folder / f"turned-{turns}.mp4"), turns))
    return paths
