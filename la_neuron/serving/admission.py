"""Bounds what the server holds at once, so that too much load means a quick refusal rather than a long queue."""

from dataclasses import dataclass

from la_neuron.serving.options import MIB
from la_neuron.serving.refusals import BusyError, TooLargeError
from la_neuron.tasks.inquiry import MAX_PROMPTS

PROMPTS_PER_SLOT = 16


@dataclass
class Ticket:
    """One request's share."""

    prompts: int = 0
    bytes: int = 0


class Admission:
    """Used from the event loop only."""

    def __init__(self, max_bytes: int) -> None:
        self.held = Ticket()
        self._max_bytes = max_bytes

    def take_bytes(self, ticket: Ticket, count: int) -> None:
        self.refuse_if_too_large(0, ticket.bytes + count)
        if self.held.bytes + count > self._max_bytes:
            raise BusyError(f"the server is busy: it holds {self.held.bytes // MIB:,} MiB of images. Try again shortly")
        ticket.bytes += count
        self.held.bytes += count

    def take_prompts(self, ticket: Ticket, count: int, limit: int) -> None:
        """A large request counts as half the limit at most. It shares the slots, so it must not shut others out."""
        self.refuse_if_too_large(count, 0)
        charge = min(count, max(1, limit // 2))
        self.refuse_if_full(limit, charge)
        ticket.prompts += charge
        self.held.prompts += charge

    def refuse_if_too_large(self, prompts: int, decoded_bytes: int) -> None:
        if prompts > MAX_PROMPTS:
            raise TooLargeError(
                f"this request would take {prompts:,} prompts, over the limit of {MAX_PROMPTS:,}. "
                "Use larger tiles, or fewer labels, queries or pages"
            )
        if decoded_bytes > self._max_bytes:
            raise TooLargeError(
                f"this request would take {decoded_bytes // MIB:,} MiB once decoded, over the limit of "
                f"{self._max_bytes // MIB:,}. Send a smaller image or fewer tiles, or raise --max-decoded-mib"
            )

    def refuse_if_full(self, limit: int, charge: int = 1) -> None:
        if self.held.prompts + charge > limit:
            raise BusyError(f"the server is busy: it holds {self.held.prompts} of {limit} prompts. Try again shortly")

    def release(self, ticket: Ticket) -> None:
        self.held.prompts -= ticket.prompts
        self.held.bytes -= ticket.bytes
