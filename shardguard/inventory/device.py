"""The released path of `Device`."""

from ..gpus.device import Device

__all__ = ["Device"]
