import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors
from support import edgy, from_bits, same_bits, tensor

import emu
from emu.dtypes.files import numpy_files
from emu.dtypes.formats import FORMATS


def sample(name, shape=(3, 5)):
    return np.arange(15).reshape(shape) % 2 == 0 if name == "bool" else edgy(np.random.default_rng(0), name, shape)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy", ".bin"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_type_comes_back(tmp_path, name, suffix):
    for x in (sample(name), sample(name).T, sample(name)[:0], sample(name)[0, 0, ...]):
        emu.save_tensors(path := tmp_path / f"x{suffix}", {"x": x})
        described = {"dtype": name, "shape": x.shape} if suffix == ".bin" else {}
        same_bits(emu.load_tensors(path, **described)["x"], x)


def test_what_numpy_writes_for_ml_dtypes(tmp_path):
    tensors = {name: sample(name) for name in ("bf16", "e5m2", "e4m3", "f32")}
    np.savez_compressed(tmp_path / "all.npz", **tensors, big=tensors["f32"].astype(">f4"), columns=tensors["f32"].T)
    loaded = emu.load_tensors(tmp_path / "all.npz")
    for name, expected in (tensors | {"big": tensors["f32"], "columns": tensors["f32"].T}).items():
        assert emu.compare(loaded[name], expected).passed
    with pytest.raises(emu.EmuError, match="do not say their type"):
        emu.cast(loaded["e4m3"], "f32")
    np.save(tmp_path / "x.npy", tensors["e4m3"])
    same_bits(emu.load_tensors(tmp_path / "x.npy", dtype="e4m3")["x"], tensors["e4m3"])


def test_safetensors_to_and_from_torch(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    tensors = {
        str(kind): torch.arange(4.0).to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    }
    save_file(tensors, tmp_path / "in.safetensors")
    loaded = emu.load_tensors(tmp_path / "in.safetensors")
    assert all(x.tolist() == [0, 1, 2, 3] for x in loaded.values())
    emu.save_tensors(tmp_path / "out.safetensors", loaded)
    back = load_file(tmp_path / "out.safetensors")
    assert all(back[name].dtype == x.dtype and back[name].tolist() == x.tolist() for name, x in tensors.items())


@pytest.mark.parametrize("suffix", [".pt", ".pth"])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_what_torch_reads_safely_we_read(tmp_path, suffix, zipped, protocol):
    torch = pytest.importorskip("torch")
    path, checkpoint = tmp_path / f"x{suffix}", {"step": 7, "model": {"w": torch.arange(3.0)}}
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        assert protocol > 3
        with pytest.raises(emu.EmuError, match="pickle_protocol"):
            emu.load_tensors(path)
    else:
        assert {name: x.tolist() for name, x in emu.load_tensors(path).items()} == {"model.w": [0, 1, 2]}


def test_labels_in_an_npz_are_passed_over(tmp_path):
    np.savez(path := tmp_path / "x.npz", label="run 7", x=np.arange(3), classes=[b"a", b"b"])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.json", "{}")
    assert {name: x.tolist() for name, x in emu.load_tensors(path).items()} == {"x": [0, 1, 2]}
    np.savez(path, label="run 7")
    with pytest.raises(emu.EmuError, match="holds no tensors"):
        emu.load_tensors(path)


def test_raw_dumps_are_little_endian_and_may_pack_nibbles(tmp_path):
    (path := tmp_path / "x.bin").write_bytes(bytes([0x80, 0x3F, 0x21, 0x40]))
    assert emu.load_tensors(path, dtype="bf16")["x"].tolist() == [1, 2.515625]
    same_bits(emu.load_tensors(path, dtype="uint4", shape=[7])["x"], from_bits([0, 8, 15, 3, 1, 2, 0], "uint4"))
    with pytest.raises(emu.EmuError, match=r"has 4 bytes, but f32\[2\] takes 8"):
        emu.load_tensors(path, dtype="f32", shape=[2])


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy"])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    emu.save_tensors(path := tmp_path / f"x{suffix}", {"x": sample("f16")})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(emu.EmuError, match=f"x{suffix}"):
            emu.load_tensors(path)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy"])
def test_a_damaged_byte_gives_tensors_or_our_error(tmp_path, suffix):
    emu.save_tensors(path := tmp_path / f"x{suffix}", {"x": sample("f16")})
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole)):
        for flip in (0x01, 0x0C, 0x80):
            path.write_bytes(whole[:position] + bytes([whole[position] ^ flip]) + whole[position + 1 :])
            try:
                emu.load_tensors(path)
            except emu.EmuError:
                refused += 1
    assert refused > 100


def test_headers_that_claim_more_than_the_file_holds(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    (tmp_path / "x.npy").write_bytes(header.getvalue() + bytes(16))
    with pytest.raises(emu.EmuError, match="the header claims"):
        emu.load_tensors(tmp_path / "x.npy")
    text = json.dumps({"x": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(16))
    with pytest.raises(emu.EmuError, match="not a valid safetensors file"):
        emu.load_tensors(tmp_path / "x.safetensors")


def test_an_object_array_is_never_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    with pytest.raises(emu.EmuError, match="object array"):
        emu.load_tensors(tmp_path / "x.npy")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(file, x):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "x.npy").write_bytes(b"old")
    monkeypatch.setattr(numpy_files, "_write_array", fill_the_disk)
    with pytest.raises(emu.EmuError, match="No space left"):
        emu.save_tensors(path, {"x": tensor([1], "f32")})
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("x.npy", b"old")]


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("x.npy", {"a": np.ones(1), "b": np.ones(1)}, "holds one tensor"),
        ("x.safetensor", {"a": np.ones(1)}, "Did you mean '.safetensors'"),
        ("absent/x.npz", {"a": np.ones(1)}, "does not exist"),
        ("x.npz", {"a": np.ones(1, complex)}, "not supported"),
        ("x.npz", np.ones(1), "expected a dict"),
    ],
)
def test_bad_writes(tmp_path, name, tensors, message):
    with pytest.raises(emu.EmuError, match=message):
        emu.save_tensors(tmp_path / name, tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "label"), [("e2m3", "F6_E2M3"), ("e3m2", "F6_E3M2")])
def test_six_bit_types_in_safetensors(name, label, tmp_path):
    x = from_bits([[1, 2, 3, 63]], name)
    emu.save_tensors(path := tmp_path / "x.safetensors", {"x": x})
    [(_, stored)] = safetensors.deserialize(path.read_bytes())
    word = 1 | 2 << 6 | 3 << 12 | 63 << 18
    assert (stored["dtype"], stored["shape"], bytes(stored["data"])) == (label, [1, 4], word.to_bytes(3, "little"))
    same_bits(emu.load_tensors(path)["x"], x)
