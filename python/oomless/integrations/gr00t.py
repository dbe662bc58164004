"""Stand-ins for Isaac-GR00T's video readers. Import them in place of its own.

They give NumPy's uint8, N x height x width x 3. GR00T's choice of backend is taken and ignored.
"""

import os
from collections.abc import Iterable
from typing import SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from oomless.video import read_array


def get_frames_by_timestamps(
    video_path: str | os.PathLike[str],
    timestamps: Iterable[SupportsFloat],
    video_backend: object = None,
    video_backend_kwargs: object = None,
    decoder_kwargs: object = None,
) -> NDArray[np.uint8]:
    """The frames that start nearest to these seconds."""
    return read_array(video_path, timestamps=timestamps, nearest=True, channels_last=True)


def get_frames_by_indices(
    video_path: str | os.PathLike[str],
    indices: Iterable[SupportsIndex],
    video_backend: object = None,
    video_backend_kwargs: object = None,
    decoder_kwargs: object = None,
) -> NDArray[np.uint8]:
    return read_array(video_path, indices, channels_last=True)
