"""Reading GGUF files: good ones against the gguf package, and each way for one to be bad."""

import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from helpers import DATA

from strata._errors import ModelFileError
from strata._gguf import FORMATS, open_pack, read_header

MINI = DATA / "flash-next-mini" / "flash-next-mini-Q8_0.gguf"
TABLE = "per_layer_token_embd.weight"


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def u32(key, value):
    return string(key) + struct.pack("<II", 4, value)


def array(key, kind, count, data=b""):
    return string(key) + struct.pack("<IIQ", 9, kind, count) + data


def tensor(name, sizes=(8,), type_id=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)


def file(keys=(), tensors=(), data=1024):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


def write(path, tensors, fill=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    fill(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def numbered(count):
    return {f"t{i}": np.full((3, 5), i, np.float32) for i in range(count)}


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "m.gguf", numbered(5), split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_formats_agree_with_the_gguf_package():
    for name in FORMATS.keys() - {"Q2_0"}:
        format = FORMATS[name]
        theirs = gguf.GGMLQuantizationType[name]
        assert (format.id, format.block_weights, format.block_bytes) == (
            theirs,
            *gguf.GGML_QUANT_SIZES[theirs],
        )
    assert FORMATS["Q2_0"].nbytes(128) == 36
    with pytest.raises(ValueError, match="33 weights"):
        FORMATS["Q8_0"].nbytes(33)


def test_a_real_file_reads_as_in_the_gguf_package():
    ours = open_pack(MINI)
    theirs = gguf.GGUFReader(MINI)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in ours.metadata.items()} == fields
    assert list(ours.tensors) == [expected.name for expected in theirs.tensors]
    for expected in theirs.tensors:
        found = ours.tensors[expected.name]
        assert (found.format.id, found.shape[::-1]) == (expected.tensor_type, tuple(expected.shape))
        assert (found.offset, found.nbytes) == (expected.data_offset, expected.n_bytes)
        assert found.read().tobytes() == expected.data.tobytes()


def test_every_kind_of_value_and_a_custom_alignment(tmp_path):
    scalars = {"uint8": 255, "int8": -1, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3}
    scalars |= {
        "uint64": 2**64 - 1,
        "int64": -4,
        "float32": 0.5,
        "float64": 0.1,
        "bool": True,
        "string": "鱻\0",
    }

    def fill(writer):
        writer.add_custom_alignment(256)
        writer.add_array("nested", [["a", ""], ["b"]])
        for kind, value in scalars.items():
            getattr(writer, f"add_{kind}")(kind, value)

    header = read_header(write(tmp_path / "m.gguf", numbered(2), fill))
    assert {k: (header.metadata[k], type(header.metadata[k])) for k in scalars} == {
        k: (v, type(v)) for k, v in scalars.items()
    }
    assert header.metadata["nested"] == [["a", ""], ["b"]]
    assert np.array_equal(header.tensors["t1"].read().view(np.float32), np.ones((3, 5)))


def test_opening_does_not_import_the_gguf_package():
    code = f"import sys, strata._gguf as g; g.open_pack({str(MINI)!r}); sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


BAD_FILES = {
    "empty": b"",
    "looks like safetensors": struct.pack("<Q", 2) + b"{}",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "HTML": b"\n<!DOCTYPE html><html>",
    "old GGML": b"tjgg\3\0\0\0",
    "not a GGUF file; it begins": b"\x7fELF" + bytes(60),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1": b"GGUF" + struct.pack("<III", 1, 0, 0),
    f"claims {2**60} tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    f"claims {2**60} metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    f"claims {2**40} strings": file([array("a", 8, 2**40)]),
    "claims to be at least 1152": file([array("a", 0, 2**60)]),
    "claims to be at least 1844": file([array("a", 8, 2, struct.pack("<Q", 2**64 - 1))]),
    "nested more than": file([array("a", 9, 1, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown value type 13": file([array("a", 13, 1)]),
    "not UTF-8": file([array("a", 8, 1, string(b"\xff"))]),
    "key 'a' appears twice": file([u32("a", 1), u32("a", 2)]),
    "alignment is 0": file([u32("general.alignment", 0)]),
    "tensor 'a' appears twice": file([], [tensor("a"), tensor("a", offset=32)]),
    "5 axes": file([], [tensor("a", (1,) * 5)]),
    "empty shape": file([], [tensor("a", (8, 0))]),
    r"type 35 \(TQ2_0\)": file([], [tensor("a", type_id=35)]),
    r"type 144 \(unknown": file([], [tensor("a", type_id=144)]),
    "rows of 640 weights.*Q4_K": file([], [tensor("a", (640, 2), 12)]),
    "overlaps 'b'": file([], [tensor("a", (16,)), tensor("b", offset=32)]),
    "needs 32 bytes as F32 but the offsets give it 64": file([], [tensor("a"), tensor("b", offset=64)]),
    "not at the start": file([], [tensor("a", offset=4)]),
    "Bonsai": file([], [tensor("a", (128, 16), 42), tensor("b", offset=16 * 34)]),
    "truncated.*tensors need": file([], [tensor("a", (2**62, 2**62))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(ModelFileError, match=rf"bad\.gguf: .*{cause}"):
        open_pack(path)


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(ModelFileError, match="not found"):
        open_pack(tmp_path / "absent.gguf")
    with pytest.raises(ModelFileError, match="not a regular file"):
        open_pack(tmp_path)


@pytest.fixture
def small():
    keys = [array("words", 8, 2, string("ab") + string("鱻")), u32("split.count", 1), array("n", 0, 2, b"12")]
    return file(keys, [tensor("a"), tensor("b", (32, 1), 8, 32)], data=66)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path, small):
    path = tmp_path / "m.gguf"
    for size in range(1, len(small)):
        path.write_bytes(small[:size])
        with pytest.raises(ModelFileError, match=r"m\.gguf: truncated"):
            open_pack(path)


def test_a_changed_byte_gives_a_readable_pack_or_a_model_file_error(tmp_path, small):
    path = tmp_path / "m.gguf"
    for position in range(len(small)):
        for byte in (0, 9, 255):
            path.write_bytes(small[:position] + bytes([byte]) + small[position + 1 :])
            try:
                pack = open_pack(path)
            except ModelFileError:
                continue
            assert all(tensor.read().size == tensor.nbytes for tensor in pack.tensors.values())


def test_any_shard_opens_them_all(shards):
    for shard in shards:
        pack = open_pack(shard)
        assert pack.paths == tuple(shards)
        assert pack.metadata["general.architecture"] == "test"
        assert [tensor.read().view(np.float32)[0, 0] for tensor in pack.tensors.values()] == [0, 1, 2, 3, 4]


def test_the_first_shard_may_hold_only_metadata(tmp_path):
    write(tmp_path / "m.gguf", numbered(3), split_max_tensors=2, small_first_shard=True)
    assert list(open_pack(tmp_path / "m-00001-of-00003.gguf").tensors) == ["t0", "t1", "t2"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda last: last.unlink(), "part 3 of 3 is missing"),
        (lambda last: last.write_bytes(last.read_bytes()[:-40]), "truncated"),
        (lambda last: last.write_bytes(last.with_name("m-00002-of-00003.gguf").read_bytes()), "part 2 of 3"),
        (lambda last: last.write_bytes(last.read_bytes().replace(b"t4", b"t0")), "'t0' is also in m-00001"),
    ],
)
def test_a_bad_shard_is_named(shards, damage, cause):
    damage(shards[2])
    with pytest.raises(ModelFileError, match=rf"m-00003-of-00003\.gguf: .*{cause}"):
        open_pack(shards[0])


def test_a_shard_of_another_model(shards, tmp_path):
    write(tmp_path / "other.gguf", numbered(6), split_max_tensors=2)
    (tmp_path / "other-00002-of-00003.gguf").replace(shards[1])
    with pytest.raises(ModelFileError, match=r"m-00002-of-00003\.gguf: a part of another model"):
        open_pack(shards[0])


def test_a_renamed_shard(shards, tmp_path):
    with pytest.raises(ModelFileError, match="one of 3 parts, but not named like"):
        open_pack(shards[0].rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("tables", [["ple-m-Q8_0.gguf", "ple-m-F16.gguf"], ["ple-other.gguf"]])
def test_an_ngram_table_beside_the_model_is_found(tmp_path, tables):
    model = write(tmp_path / "no-ple-m-Q8_0.gguf", numbered(1), lambda w: w.add_array("test.ple.layers", [1]))
    assert TABLE not in open_pack(model).tensors
    for name in tables:
        write(tmp_path / name, {TABLE: np.ones((4, 16), np.float16)})
    assert open_pack(model).tensors[TABLE].path.name == tables[0]
    assert TABLE not in open_pack(write(tmp_path / "dense.gguf", numbered(1))).tensors
