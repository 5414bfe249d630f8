"""How fast the running streams go."""


class Progress:
    """Counts the engine's steps, as the chunks of all streams show them."""

    def __init__(self) -> None:
        self.chunks = 0  # each stream adds its own, with no lock: a lost one does no harm
        self.engine_output = 0  # it grows while an engine makes tokens, also for plain replies
        self.streams = 0
        self._counted = 0
        self._steps = self._seconds = self._at = self.moved_at = 0.0
        self._tokens_seen = self._chunks_seen = 1.0

    def read(self, now: float) -> tuple[float, float]:
        """Steps so far, and the seconds in which they could be seen."""
        chunks = self.chunks
        if self.streams:
            tokens = (chunks - self._counted) * self._tokens_seen / self._chunks_seen
            self._steps += tokens / self.streams
            self._seconds += now - self._at
        if chunks != self._counted or not self.streams:
            self.moved_at = now
        self._counted, self._at = chunks, now
        return self._steps, self._seconds

    def count_streams(self, more: int, now: float) -> None:
        self.read(now)
        self.streams += more

    def calibrate(self, tokens: float, chunks: int) -> None:
        self._tokens_seen = self._tokens_seen * 0.95 + tokens
        self._chunks_seen = self._chunks_seen * 0.95 + chunks
