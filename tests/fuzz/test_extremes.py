"""Small files that ask for vast time or memory, which mutation seldom makes."""

import gzip
import io
import pickle
import zipfile
import zlib

import pytest
import torch
from fuzz.campaign import limits
from incidents import diagnose

from samebits.checkpoint.reading.files import read_checkpoint
from samebits.model.errors import FormatError
from samebits.model.recordings import HEADER, StreamEncoder
from samebits.model.records import Kind
from samebits.runs.opening import scratch_file
from samebits.runs.scanning import Scan

# To hash the first would take years, and the second would overflow the stack.
UNHASHABLE = {"wide": b"N" + (pickle.DUP + pickle.TUPLE2) * 60, "deep": b"N" + pickle.TUPLE1 * 200_000}


def text(word):
    return pickle.BINUNICODE + len(word).to_bytes(4, "little") + word.encode()


def archive(description, packing=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", packing) as members:
        members.writestr("a/data.pkl", b"\x80\x02" + description + b".")
        members.writestr("a/data/0", bytes(4))
    return file.getvalue()


def with_flag(key):
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + b"K\x01tQ"
    return archive(b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00))\x89}}" + key + b"\x88stR")


def with_layout(key):
    return archive(b"ctorch._utils\n_rebuild_sparse_tensor\nctorch.serialization\n_get_layout\n" + key + b"\x85R)\x86R")


def with_older_header(key):
    torch.save(1, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue().replace(text("protocol_version"), key)


def read(tmp_path, data):
    (tmp_path / "given").write_bytes(data)
    with limits():
        return read_checkpoint(str(tmp_path / "given"))


@pytest.mark.parametrize("key", ["wide", pytest.param("deep", marks=pytest.mark.slow)])
def test_nothing_of_a_pickle_but_text_is_hashed(tmp_path, key):
    assert read(tmp_path, with_flag(UNHASHABLE[key])).leaves[""].dtype == "float32"
    assert read(tmp_path, with_older_header(UNHASHABLE[key])).leaves == {"": 1}
    with pytest.raises(FormatError, match=r"given: it is cut off or damaged"):
        read(tmp_path, with_layout(UNHASHABLE[key]))


@pytest.mark.parametrize("packing", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_methods_that_zipfile_unpacks_without_a_limit_are_refused(tmp_path, packing):
    with pytest.raises(FormatError, match="packed in a way that torch does not read"):
        read(tmp_path, archive(b"N", packing))


@pytest.mark.slow
@pytest.mark.parametrize("is_archive", [False, True])
def test_a_packed_pickle_of_countless_objects(tmp_path, is_archive):
    objects = pickle.EMPTY_DICT * 10_000_000
    with pytest.raises(FormatError, match="unpack it first"):
        read(tmp_path, archive(objects, zipfile.ZIP_DEFLATED) if is_archive else gzip.compress(b"\x80\x02" + objects))


def test_a_table_of_countless_slots(monkeypatch):
    table = zlib.compress(b'[["weight",[' + b'"",' * 10_000_000 + b'""]]]', 1)
    monkeypatch.setattr(StreamEncoder, "_table", lambda *_: table)
    with scratch_file() as file, limits():
        file.write(HEADER + StreamEncoder().step(0, ((Kind.WEIGHT, ("a",)),), [1], 0.0, 1)), file.flush()
        (stream,) = Scan(file, "given").streams.values()
        with pytest.raises(FormatError, match="given is damaged"):
            stream.step(0)


@pytest.mark.slow
def test_a_log_that_was_packed_again_and_again(tmp_path):
    terabyte = gzip.compress(gzip.compress(gzip.compress(b"a line\n" * 150_000) * 1000) * 1000)
    assert "unpack it first" in " ".join(diagnose(tmp_path, given=terabyte).notes)
