"""What a vendor's driver says of this machine's cards."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..errors import ShardguardError
from .device import Device


class DriverError(ShardguardError):
    """The vendor's library cannot start. It may work later, as when the driver is still loading."""


class NoDriver(DriverError):
    """The vendor's library is not installed."""


@dataclass
class Card:
    uuid: str
    minor: int  # of its device file
    memory: int  # what programs can use, in bytes
    mig: bool
    processes: dict[int, int | None] | None = (
        None  # bytes by process id; None for what the driver does not tell
    )
    problem: str = ""  # why it lists no processes

    def has_file(self, path: str) -> bool:
        """Whether gres.conf means this card by that device file. Each vendor's subclass knows."""
        return False


@dataclass
class Reading:
    cards: list[Card] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of cards that did not even give their UUID
    worth_retrying: bool = False  # whether another reading may lack those problems

    def card_at(self, path: str) -> Card | None:
        return next((card for card in self.cards if card.has_file(path)), None)

    def card_of(self, device: Device) -> Card | None:
        """By its UUID, or by its device file where the inventory has no UUID yet."""
        if device.mig:
            return None
        if device.uuid:
            return next((card for card in self.cards if card.uuid == device.uuid), None)
        return self.card_at(device.file)


def with_card(device: Device, card: Card | None) -> Device:
    """The device with its card's UUID and memory. A MIG instance never gets those of the whole card."""
    if not card:
        return device
    uuid, memory = ("", 0) if card.mig else (card.uuid, card.memory)
    return Device(device.shards, device.type, device.file, card.mig, uuid, memory)


def why_unmonitored(device: Device, reading: Reading | None) -> str:
    """Why the reading does not list the device's processes; "" if it does."""
    card = reading.card_of(device) if reading else None
    if with_card(device, card).mig:
        return "MIG instances are not monitored"
    return card.problem if card else "NVML does not list it" if reading else "NVML gave no reading"
