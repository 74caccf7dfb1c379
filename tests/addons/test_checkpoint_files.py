"""The single files of a `TaskSession`'s checkpoint: no size or depth exhausts the process."""

import functools
import io
import tracemalloc
import zipfile

import numpy as np
import pytest

import popxl
from popxl_addons import _checkpoint_files as files

ZEROS = bytes(1 << 23)


@pytest.fixture
def variable():
    with popxl.Ir().main_graph:
        return popxl.variable(np.zeros((2, 3), "f"), name="w")


def header(dtype, shape):
    file, fields = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


@pytest.mark.parametrize(
    ("start", "method", "error", "message"),
    [
        (header("<f4", (1 << 21,)), zipfile.ZIP_DEFLATED, ValueError, r"holds shape \(2097152,\)"),
        (header(f"V{1 << 23}", ()), zipfile.ZIP_DEFLATED, TypeError, r"holds \|V8388608"),
        (header("<f4", (2, 3)), zipfile.ZIP_DEFLATED, ValueError, "its size is not"),
        (b"\x93NUMPY\2\0\0\0\x80\0", zipfile.ZIP_DEFLATED, ValueError, "array header"),
        (header("<f4", (1 << 21,)), zipfile.ZIP_BZIP2, ValueError, "another method"),
    ],
    ids=["shape", "dtype", "trailing", "header", "bzip2"],
)
def test_an_entry_that_does_not_fit_is_not_inflated(
    variable, tmp_path, start, method, error, message
):
    with zipfile.ZipFile(tmp_path / "w.npz", "w", method) as archive:
        archive.writestr("w.npy", start + ZEROS)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=f"w.npz.*{message}"):
            files.read_variable(tmp_path / "w.npz", variable)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(ZEROS) // 8


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_any_version_order_and_byte_order_of_an_entry_is_read(variable, tmp_path, version):
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array(member, np.arange(6, dtype=">f4").reshape(3, 2).T, version)
    assert files.read_variable(tmp_path / "w.npz", variable).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_damage_far_from_the_header_is_found(tmp_path):
    with popxl.Ir().main_graph:
        variable = popxl.variable(np.zeros(100_000, "f"))
    np.savez(tmp_path / "w.npz", w=np.arange(100_000, dtype="f"))
    content = (tmp_path / "w.npz").read_bytes()
    (tmp_path / "w.npz").write_bytes(content.replace(np.float32(99_999).tobytes(), bytes(4)))
    with pytest.raises(ValueError, match="w.npz is damaged.*CRC"):
        files.read_variable(tmp_path / "w.npz", variable)


def test_a_state_that_is_too_deep_is_neither_read_nor_written(tmp_path):
    (tmp_path / "info.json").write_text('{"a": ' * 100_000)
    with pytest.raises(ValueError, match="info.json.*more than 100 deep"):
        files.read_session_state(tmp_path / "info.json")
    state = functools.reduce(lambda inner, _: {"a": inner}, range(101), 0)
    with pytest.raises(ValueError, match="`session_state`.*more than 100 deep"):
        files.encode_session_state(state)
