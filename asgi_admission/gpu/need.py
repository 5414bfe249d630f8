"""The device memory that a request needs."""

from dataclasses import dataclass

from ..config.settings import Settings
from ..scheduler.ticket import Ticket
from .kv import KvCache, read_model


@dataclass(frozen=True)
class Need:
    fixed: int
    cache: KvCache | None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Need":
        """Raises ModelError."""
        cache = None
        if settings.kv_bytes_per_token is not None:
            cache = KvCache.flat(settings.kv_bytes_per_token)
        elif settings.model is not None:
            cache = read_model(settings.model)
        return cls(settings.request_memory or 0, cache)

    def of(self, ticket: Ticket) -> int:
        if ticket.declared_memory is not None:  # from `classify`
            return ticket.declared_memory
        size = ticket.size
        # Each choice is taken to keep its own copy of the prompt, as transformers does.
        prompts = max(size.prompts, 1) if ticket.declared_tokens is None else size.choices
        output = ticket.longest_output / size.choices
        if self.cache is not None and ticket.declared_tokens is None:
            output = min(output, self.cache.max_length or output)  # a cap that means "no cap"
        return self.for_length(ticket.cost.prompt / prompts + output, size.choices)

    def for_length(self, tokens: float, sequences: int = 1) -> int:
        return self.fixed + (sequences * self.cache.bytes_for(tokens) if self.cache else 0)
