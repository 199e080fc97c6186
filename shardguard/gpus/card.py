"""What a vendor's driver says of this machine's cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import ShardguardError
from ..inventory.device import AMD, OTHER, Device
from . import files


class DriverError(ShardguardError):
    """The vendor's library cannot start. It may work later, as when the driver is still loading."""


class NoDriver(DriverError):
    """The vendor's library is not installed."""


@dataclass
class Card:
    """A card, or a part of one that has its own device file. What the driver does not tell is left empty."""

    vendor: str
    uuid: str
    minor: int | None  # of its device file
    memory: int  # what programs can use, in bytes
    pci: str = ""
    mig: bool = False  # a MIG instance; or a card in MIG mode, which has neither a UUID nor memory here
    processes: dict[int, int | None] | None = None  # bytes by process id
    problem: str = ""  # why it lists no processes
    shares_memory: bool = False  # with another of the reading's cards
    stem: str = "nvidia"  # the name of its device file, before the minor
    busy: dict[int, int] | None = None  # the percentage of its recent time, by process id

    def has_file(self, path: str) -> bool:
        """Whether gres.conf means this card by that device file."""
        if (minor := files.number(path, self.stem)) is not None:
            return minor == self.minor
        return bool(self.pci) and files.drm_owner(path) == (self.vendor, self.pci)


@dataclass
class Reading:
    cards: list[Card] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of cards that could not be read at all
    worth_retrying: bool = False  # whether another reading may lack those problems
    failures: dict[str, str] = field(default_factory=dict)  # by source, where another vendor did answer
    with_time: bool = False  # whether the cards are asked for `busy`, which only people look at

    def card_at(self, path: str) -> Card | None:
        return next((card for card in self.cards if card.has_file(path)), None)

    def card_of(self, device: Device) -> Card | None:
        """By its UUID, or else by its device file. A MIG instance's UUID changes when it is made anew."""
        if device.uuid and not device.mig:
            found = next((card for card in self.cards if card.uuid == device.uuid), None)
            if found:
                return found
            split = self.card_at(device.file)
            return split if split and split.mig else None
        return self.card_at(device.file) or next(
            (card for card in self.cards if device.pci and card.pci == device.pci and card.minor is None),
            None,
        )

    def _only_card(self, device: Device) -> Card | None:
        """A node's only GPU is its only card, unless the device file says otherwise."""
        if len(self.cards) != 1 or self.problems or self.failures or device.mig:
            return None
        card = self.cards[0]
        return card if not device.vendor or (device.vendor == card.vendor and card.minor is None) else None

    def describe(self, devices: Sequence[Device]) -> list[Device]:
        """The devices, each with what is known of the card behind its file."""
        described = []
        for device in devices:
            card = self.card_at(device.file) or (self._only_card(device) if len(devices) == 1 else None)
            if not card and device.mig and not (self.problems or self.failures):  # it has been destroyed
                card = Card(device.vendor, "", None, 0, mig=True)
            described.append(with_card(device, card))
        return described


def with_card(device: Device, card: Card | None) -> Device:
    """The device with what its card tells."""
    if not card:
        return device
    pci = card.pci or device.pci
    return Device(device.shards, device.type, device.file, card.mig, card.uuid, card.memory, card.vendor, pci)


def why_unmonitored(device: Device, reading: Reading | None) -> str:
    """Why the reading does not list the device's processes; "" if it does."""
    if device.vendor == OTHER:
        return "it is neither NVIDIA's nor AMD's"
    card = reading.card_of(device) if reading else None
    driver = "amdgpu" if device.vendor == AMD else "NVML"
    return card.problem if card else f"{driver} does not list it" if reading else f"{driver} gave no reading"
