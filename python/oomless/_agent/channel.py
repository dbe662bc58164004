"""A mapped file that the supervisor reads. Writing costs no system call and survives SIGKILL.

crates/watch/src/agent/channel.rs reads this layout: six 64-bit counters, then three rings of JSON
lines. Batches and readings have their own, so that a fast loop cannot push out a rare note.
"""

import _thread
import json
import mmap
import os

STEPS, CENSUSES_ASKED, NOTES_WRITTEN, BATCHES_WRITTEN, BATCHES, READINGS_WRITTEN = range(6)
HEADER = 48
RING = 64 << 10
# It holds the readings of the first steps, however fast they come.
READINGS_RING = 128 << 10
SIZE = HEADER + 2 * RING + READINGS_RING


class Channel:
    def __init__(self, folder: str) -> None:
        path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # With every block written now, a disk that fills later cannot cause SIGBUS.
            os.write(descriptor, bytes(SIZE))
            self._map = mmap.mmap(descriptor, SIZE)
        except (OSError, ValueError):
            os.unlink(path)
            raise
        finally:
            os.close(descriptor)
        self.counters = memoryview(self._map)[:HEADER].cast("Q")
        self._lock = _thread.RLock()
        self._histories = 0
        self._attachment = os.path.join(folder, f".{os.path.basename(path)}")

    def note(self, **note: object) -> None:
        self._append(NOTES_WRITTEN, HEADER, json.dumps(note).encode() + b"\n")

    def attach(self, text: str) -> None:
        """Replace the file that goes with this channel, for a report too long to be a note."""
        with open(f"{self._attachment}.part", "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(f"{self._attachment}.part", self._attachment)
        self.note(attached=None)

    def attach_history(self, snapshot: bytes) -> None:
        """Leave one more of the allocator's snapshots. The supervisor removes it."""
        self._histories += 1
        with open(f"{self._attachment}.{self._histories}", "wb") as file:
            file.write(snapshot)
        self.note(history=self._histories)

    def batch(self, shapes: list[list[int]], tensors: int, size: int) -> None:
        """Describe the batch that was just counted. One that is only counted is like the last."""
        line = b'[%d,{"step":%d,"shapes":%a,"tensors":%d,"bytes":%d}]\n'
        figures = self.counters[BATCHES], self.counters[STEPS], shapes, tensors, size
        self._append(BATCHES_WRITTEN, HEADER + RING, line % figures)

    def reading(self, **figures: object) -> None:
        line = json.dumps(figures).encode() + b"\n"
        self._append(READINGS_WRITTEN, HEADER + 2 * RING, line, READINGS_RING)

    def _append(self, counter: int, ring: int, line: bytes, size: int = RING) -> None:
        if len(line) > RING // 2:
            return
        with self._lock:
            written = self.counters[counter]
            at = written % size
            head = line[: size - at]
            self._map[ring + at : ring + at + len(head)] = head
            if len(head) < len(line):
                self._map[ring : ring + len(line) - len(head)] = line[len(head) :]
            self.counters[counter] = written + len(line)
