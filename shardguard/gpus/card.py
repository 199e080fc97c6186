"""What a vendor's driver says of this machine's cards."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import ShardguardError
from ..inventory.device import AMD, OTHER, Device
from . import files


class DriverError(ShardguardError):
    """The vendor's library cannot start. It may work later, as when the driver is still loading."""


class NoDriver(DriverError):
    """The vendor's library is not installed."""


class Card:
    """A card, or a part of one that has its own device file. What the driver does not tell is left empty."""

    mig: bool = False  # a MIG instance; or a card in MIG mode, which has neither a UUID nor memory here
    processes: dict[int, int | None] | None = None  # bytes by process id
    problem: str = ""  # why it lists no processes
    shares_memory: bool = False  # with another of the reading's cards
    stem: str = "nvidia"  # the name of its device file, before the minor
    busy: dict[int, int] | None = None  # the percentage of its recent time, by process id

    def __init__(
        self, vendor: str, uuid: str, minor: int | None, memory: int, pci: str = "", **rest: object
    ) -> None:
        """`minor` is its device file's, and `memory` the bytes that programs can use."""
        self.vendor, self.uuid, self.minor, self.memory, self.pci = vendor, uuid, minor, memory, pci
        vars(self).update(rest)

    def has_file(self, path: str) -> bool:
        """Whether gres.conf means this card by that device file."""
        if (minor := files.number(path, self.stem)) is not None:
            return minor == self.minor
        return bool(self.pci) and files.drm_owner(path) == (self.vendor, self.pci)


class Reading:
    def __init__(self, cards: Sequence[Card] = (), with_time: bool = False) -> None:
        self.cards = list(cards)
        self.problems: list[str] = []  # of cards that could not be read at all
        self.worth_retrying = False  # whether another reading may lack those problems
        self.failures: dict[str, str] = {}  # by source, where another vendor did answer
        self.with_time = with_time  # whether the cards are asked for `busy`, which only people look at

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
