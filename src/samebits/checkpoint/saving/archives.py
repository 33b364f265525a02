"""The bytes that torch.save would put before and after a tensor's elements, so that those need no further copy."""

from __future__ import annotations

import functools
import pickle
import pickletools
import struct
import zlib

from ..reading.tensors import row_major

ALIGNMENT = 64
_LOCAL, _CENTRAL = struct.Struct("<4s5H3I2H"), struct.Struct("<4s6H3I5H2I")
_END64, _LOCATOR, _END = struct.Struct("<4sQ2H2I4Q"), struct.Struct("<4sIQI"), struct.Struct("<4s4H2IH")
_ZIP64, _SEE_EXTRA, _FIRST_DAY = 45, 0xFFFFFFFF, 33


@functools.lru_cache(maxsize=4096)
def frame(dtype: str, shape: tuple[int, ...], size: int) -> tuple[bytes, bytes]:
    """For `size` bytes of elements. Both parts together make a zip archive, in which the elements are aligned."""
    before = directory = b""
    for name, content in (
        ("data.pkl", _description(dtype, shape, size)),
        ("byteorder", b"little"),
        ("version", b"3\n"),
    ):
        local, central = _headers(name, zlib.crc32(content), len(content), b"", len(before))
        before, directory = before + local + content, directory + central
    sizes = struct.pack("<2H2Q", 1, 16, size, size)
    room = -(len(before) + len(_headers("data/0", 0, 0, sizes, 0)[0]) + 4) % ALIGNMENT
    # A CRC of 0 is torch's own way to give none. The fingerprint does that job.
    local, central = _headers(
        "data/0", 0, _SEE_EXTRA, sizes + b"FB" + struct.pack("<H", room) + bytes(room), len(before)
    )
    before, directory = before + local, directory + central
    start = len(before) + size
    end = _END64.pack(b"PK\x06\x06", _END64.size - 12, _ZIP64, _ZIP64, 0, 0, 4, 4, len(directory), start)
    end += _LOCATOR.pack(b"PK\x06\x07", 0, start + len(directory), 1)
    end += _END.pack(b"PK\x05\x06", 0, 0, 4, 4, len(directory), min(start, _SEE_EXTRA), 0)
    return before, directory + end


def _headers(name: str, crc: int, size: int, extra: bytes, offset: int) -> tuple[bytes, bytes]:
    path = f"archive/{name}".encode()
    common = _ZIP64, 0, 0, 0, _FIRST_DAY, crc, size, size, len(path), len(extra)
    return (
        _LOCAL.pack(b"PK\x03\x04", *common) + path + extra,
        _CENTRAL.pack(b"PK\x01\x02", _ZIP64, *common, 0, 0, 0, 0, offset) + path + extra,
    )


def _description(dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    """The pickle of a call that makes a tensor of any dtype from the storage "0"."""

    def plain(*values: object) -> bytes:
        pickles = (pickletools.optimize(pickle.dumps(value, 2)) for value in values)
        return b"".join(whole[2:-1] for whole in pickles)

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    storage = plain("storage") + named("torch.storage", "UntypedStorage") + plain("0", "cpu", size)
    arguments = pickle.MARK + storage + pickle.TUPLE + pickle.BINPERSID + plain(0, shape, row_major(shape), False)
    arguments += named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE + named("torch", dtype)
    call = named("torch._utils", "_rebuild_tensor_v3") + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP
