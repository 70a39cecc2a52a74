"""Timeouts that uvicorn lacks: for an incomplete header, and for a response that is not read."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 20.0


class TimeoutProtocol(H11Protocol):
    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So that `pause_writing` reports any bytes that the client has not taken.
        transport.set_write_buffer_limits(0)
        self._update_header_timer()

    def data_received(self, data: bytes) -> None:
        previous_cycle = self.cycle
        super().data_received(data)
        if self.cycle is not previous_cycle:
            _cancel_timer(self._header_timer)
            self._header_timer = None
        else:
            self._update_header_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel_timer(self._write_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._header_timer)
        _cancel_timer(self._write_timer)
        super().connection_lost(exc)

    def _update_header_timer(self) -> None:
        if not self._header_timer and (not self.cycle or self.cycle.response_complete):
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
