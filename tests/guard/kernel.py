"""A client of the simulated kernel driver inside a probe, for requests that libcuda does not make."""

import struct

from tests.guard.probe import MIB

NO_MEMORY = 0x51
SYSTEM_MEMORY, VIDEO_MEMORY, CLIENT, DEVICE, SUBDEVICE = 0x3E, 0x40, 0x41, 0x80, 0x2080
GPU_INSTANCE, COMPUTE_INSTANCE = 0xC637, 0xC638
TOTAL, FREE = 9, 0x16


class Client:
    """It has opened a card. Its methods give a new object's handle, or None where the kernel refused."""

    def __init__(self, probe, card=0):
        self.probe, self.handle, self._last = probe, 0, 0x100
        self.descriptor = probe.call(probe.dlsym(probe.driver, "simgpu_descriptor"))[0] % 2**32
        self.parameters = probe.run("calloc", 1, 2048)
        self.handle = self.make(0, CLIENT, handle=0)
        self.device = self.make(self.handle, DEVICE, struct.pack("I", card))
        self.subdevice = self.make(self.device, SUBDEVICE)

    def new_handle(self):
        self._last += 1
        return self._last

    def send(self, escape, call):
        request = 3 << 30 | len(call) << 16 | ord("F") << 8 | escape
        result, answer = self.probe.call(self.probe.dlsym(0, "ioctl"), self.descriptor, request, call)
        assert result % 2**32 == 0
        return answer

    def _made(self, answer, handle_at, status_at):
        (status,) = struct.unpack_from("I", answer, status_at)
        assert status in (0, NO_MEMORY), status
        return None if status else struct.unpack_from("I", answer, handle_at)[0]

    def make(self, parent, kind, parameters=bytes(8), handle=None):
        self.probe.run("memmove", self.parameters, parameters, len(parameters))
        names = self.handle, parent, self.new_handle() if handle is None else handle, kind
        return self._made(self.send(0x2B, struct.pack("4IQ24x", *names, self.parameters)), 8, 40)

    def allocate(self, mib, parent=None, kind=VIDEO_MEMORY, attributes=(0, 0), **options):
        parameters = struct.pack("24x2I32xQ56x", *attributes, int(mib * MIB))
        return self.make(parent or self.device, kind, parameters, **options)

    def allocate_system_memory(self, mib):
        """By the older request."""
        names = self.handle, self.device, self.new_handle(), SYSTEM_MEMORY
        return self._made(self.send(0x27, struct.pack("4I16xQ16x", *names, mib * MIB - 1)), 8, 40)

    def use_heap(self, function, words):
        """`words` are those of 32 bits in the request, by their offsets."""
        call = bytearray(struct.pack("3I172x", self.handle, self.device, function))
        for offset, value in words.items():
            struct.pack_into("I", call, offset, value)
        return self._made(self.send(0x4A, bytes(call)), 44, 20)

    def duplicate(self, client, handle):
        names = self.handle, self.device, self.new_handle(), client.handle, handle
        return self._made(self.send(0x34, struct.pack("5I8x", *names)), 8, 24)

    def free(self, handle):
        """Gives the status."""
        return struct.unpack("12xI", self.send(0x29, struct.pack("4I", self.handle, 0, handle, 0)))[0]

    def size_mib(self, index, length=1028):
        """`length` is that of the release's list. 16 asks with the request's first revision."""
        figure = self.parameters + 16
        head = (
            struct.pack("I4xQ2I", 1, figure, index, 0) if length == 16 else struct.pack("3I12x", 1, index, 0)
        )
        self.probe.run("memmove", self.parameters, head, len(head))
        command = 0x20801301 if length == 16 else 0x20801303
        self.send(
            0x2A, struct.pack("4IQ2I", self.handle, self.subdevice, command, 0, self.parameters, length, 0)
        )
        answer = self.probe.call(self.probe.dlsym(0, "memmove"), bytes(24), self.parameters, 24)[1]
        return struct.unpack_from("I", answer, 20 if length == 16 else 8)[0] / 1024
