"""Ends streamed text before a stop string, however the tokens split it."""


class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""  # the end of the text so far, which may start a stop string

    def add(self, piece: str) -> str:
        """Adds a piece, and returns the text that is now known to come before any stop string."""
        if self.found:
            return ""
        text = self._held + piece
        # The first to be complete wins, so that the result does not depend on the size of the pieces.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        safe = next(
            (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]

    def would_end(self, piece: str) -> bool:
        """Whether adding this piece would complete a stop string."""
        text = self._held + piece
        return any(stop in text for stop in self._stops)

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
