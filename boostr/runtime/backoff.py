"""Stops recording a step that keeps changing, since a recording costs several plain steps."""

_FREE_TRIES = 4
_LONGEST_PAUSE = 256  # steps
_WORTHWHILE = 8  # replays, which save about as much as a recording costs


class Backoff:
    """After a few recordings that were not worthwhile, each further one waits twice as long."""

    def __init__(self) -> None:
        self._wasted = self._replays = self._pause = 0

    def note_replay(self) -> None:
        self._replays += 1

    def allows_recording(self) -> bool:
        """Ask once for each step that has no valid recording. After True, record it."""
        if self._replays >= _WORTHWHILE:
            self._wasted = self._pause = 0
        self._replays = 0
        if self._pause:
            self._pause -= 1
            return False
        self._wasted += 1
        if self._wasted > _FREE_TRIES:
            self._pause = min(2 ** min(self._wasted - _FREE_TRIES, 16), _LONGEST_PAUSE)
        return True
