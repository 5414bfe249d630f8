"""Stored responses. A request with `previous_response_id` has a history that its body lacks."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from ..gate.ticket import PIECE_TOKENS, Served, Ticket

_MOST_PIECES = 1 << 20
_PIECES_FOR_AN_ID = 32  # what one takes of that, by itself


class Chains:
    def __init__(self) -> None:
        self._stored: OrderedDict[str, tuple[float, Sequence[int]]] = OrderedDict()
        self._pieces = 0

    def tokens_of(self, response_id: str) -> float | None:
        return self._stored.get(response_id, (None,))[0]

    def pieces_of(self, ticket: Ticket) -> Sequence[int]:
        """Of its whole prompt. Replies are not hashed, so made-up pieces stand for them."""
        if not ticket.continues:
            return ticket.pieces
        pieces = array("Q", self._stored.get(ticket.continues, (0, ()))[1])
        start = min(int((ticket.context or 0) / PIECE_TOKENS), _MOST_PIECES)
        pieces.extend(abs(hash((ticket.continues, place))) for place in range(len(pieces), start))
        before = pieces[-1] if pieces else 0  # an id can be stored again, with another history
        pieces.extend(abs(hash((before, piece))) for piece in ticket.pieces)
        return pieces

    def keep(self, name: str, ticket: Ticket, served: Served) -> None:
        self._drop(name)
        self._stored[name] = ticket.used(served).tokens, ticket.pieces
        self._pieces += _PIECES_FOR_AN_ID + len(ticket.pieces)
        while self._pieces > _MOST_PIECES:
            self._drop(next(iter(self._stored)))

    def _drop(self, name: str) -> None:
        if stored := self._stored.pop(name, None):
            self._pieces -= _PIECES_FOR_AN_ID + len(stored[1])
