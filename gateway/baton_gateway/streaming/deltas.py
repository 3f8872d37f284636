"""Turns a stage's tokens into text deltas.

Text waits while it ends inside a character, or while it may start a stop string. When the request asks for logprobs,
the tokens wait with their text, so that the logprobs' bytes join to exactly the text that is sent.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import Tokens
from baton_gateway.planning.families import Work
from baton_gateway.planning.request import Request
from baton_gateway.streaming.detokenizer import Piece, Run, TextStream
from baton_gateway.streaming.stop_strings import StopStrings


class TextDeltas:
    def __init__(self, text: TextStream, request: Request, work: Work, part_after: Mapping[int, pb.TextPart]) -> None:
        self._text = text
        self._thoughts = work.thoughts
        self._part = self._first_part = work.first_part
        self._part_after = part_after
        self._silent_ids = set(request.stop_token_ids)
        self._stop_strings = request.stop
        self._stops = StopStrings(request.stop)
        self._has_logprobs = "logprobs" in request.sampling
        self._unsent = deque[tuple[int, pb.TokenLogprob | None]]()
        self._waiting = deque[tuple[Run, int]]()  # runs that may start a stop string, with their lengths in its search
        self._cleared = 0  # how many of their characters come before any stop string
        self._ready: list[Run] = []
        if self._thoughts and self._thoughts.thinking:
            self._part = pb.TEXT_PART_THOUGHT

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, tokens: Tokens) -> Iterator[pb.TextDelta]:
        for index, token in enumerate(tokens.ids):
            is_sampled = index == 0 and tokens.HasField("logprob")
            self._unsent.append((token, tokens.logprob if is_sampled else None))
            self._add_token(token)
            part = self._next_part(token)
            if part != self._part or token in self._part_after:
                yield from self.flush()
                self._text.restart()
                self._part = part
        yield from self.flush() if self.stopped else self._take_ready()

    def flush(self) -> Iterator[pb.TextDelta]:
        """Ends the text of the current part."""
        self._search(self._text.flush())
        self._release(self._stops.flush())
        yield from self._take_ready()

    def _add_token(self, token: int) -> None:
        is_markup = self._thoughts is not None and self._thoughts.read(token)
        if spelling := self._spelling_in_stops(token):
            self._search(self._text.flush())
            self._search_as(Run("", [Piece(token, skipped=True)]), spelling)
        elif is_markup or token in self._silent_ids:
            self._search(self._text.skip(token))
        else:
            self._search(self._text.add(token))
        # Byte tokens, such as a newline's, would otherwise be held until the model wrote something else.
        if self._stop_strings and self._stops.would_end(self._text.pending):
            self._search(self._text.flush())

    def _next_part(self, token: int) -> pb.TextPart:
        if self._thoughts:
            return pb.TEXT_PART_THOUGHT if self._thoughts.thinking else self._first_part
        return self._part_after.get(token, self._part)

    def _spelling_in_stops(self, token: int) -> str:
        """A tag's spelling, if a stop string has all of it. Other tags are not searched, or "end" would find most."""
        if token not in self._text.vocabulary.tags:
            return ""
        spelling = self._text.token_text(token)
        return spelling if any(spelling in stop for stop in self._stop_strings) else ""

    def _search(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._search_as(run, run.text)

    def _search_as(self, run: Run, text: str) -> None:
        self._waiting.append((run, len(text)))
        self._release(self._stops.add(text))

    def _release(self, cleared: str) -> None:
        self._cleared += len(cleared)
        while self._waiting:
            run, length = self._waiting[0]
            if length > self._cleared:
                if not self.stopped:
                    return
                run.cut(self._cleared)
            self._waiting.popleft()
            self._cleared = max(0, self._cleared - length)
            self._ready.append(run)

    def _take_ready(self) -> Iterator[pb.TextDelta]:
        runs, self._ready = self._ready, []
        delta = pb.TextDelta(text="".join(run.text for run in runs), part=self._part)
        if self._has_logprobs:
            for piece in (piece for run in runs for piece in run.pieces):
                token, logprob = self._unsent.popleft()
                delta.token_ids.append(token)
                if logprob is not None:
                    delta.logprobs.append(logprob)
                    self._describe(delta.logprobs[-1], piece)
        else:
            delta.token_ids.extend(token for token, _ in self._unsent)
            self._unsent.clear()
        if delta.token_ids or delta.text:
            yield delta

    def _describe(self, entry: pb.TokenLogprob, piece: Piece) -> None:
        vocabulary = self._text.vocabulary
        entry.text = self._text.token_text(piece.token) if piece.skipped else piece.utf8.decode(errors="replace")
        entry.utf8 = piece.utf8
        for other in entry.top:
            if vocabulary.has_text(other.token_id):
                other.text = vocabulary.decode([other.token_id], vocabulary.filler)
                other.utf8 = vocabulary.loose_bytes(other.token_id) or other.text.encode()
            else:
                other.text = self._text.token_text(other.token_id)
