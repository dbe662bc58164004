"""Saves what torchcodec makes of each video: every frame, and those at some times."""

import sys

import numpy as np
from torchcodec.decoders import VideoDecoder

for path in sys.argv[1:]:
    decoder = VideoDecoder(path)
    about = decoder.metadata
    frames = decoder.get_frames_in_range(0, len(decoder))
    between = np.random.default_rng(0).uniform(
        about.begin_stream_seconds, about.end_stream_seconds, 20
    )
    times = np.concatenate([frames.pts_seconds, between])
    np.savez(
        path,
        frames=frames.data,
        times=times,
        played=decoder.get_frames_played_at(times.tolist()).data,
    )
