"""Our view of XLA's C interface, against the header that jaxlib ships."""

import ctypes
import re
from pathlib import Path

import jax
import pytest

from popxl.targets.cpu.native import ffi

SCALARS = {
    "size_t": ctypes.c_size_t,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "XLA_FFI_Handler_Traits": ctypes.c_uint32,
}


@pytest.fixture(scope="module")
def header():
    text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)
    text = re.sub(r"\bXLA_FFI_InternalExtension\b", "XLA_FFI_Extension_Base", text)  # Its new name.
    return re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", text)


def type_in(header, name):
    """Return a type of the header, which `ctypes` lays out as a C compiler would."""
    if "*" in name:
        return ctypes.c_void_p
    if name in SCALARS:
        return SCALARS[name]
    if re.search(rf"enum \{{[^}}]*\}} {name};", header):
        return ctypes.c_int
    (body,) = re.findall(rf"struct {name} \{{([^}}]*)\}}", header)
    declarations = re.findall(r"\s*([^;]+?)\s*(\w+);", body)
    assert len(declarations) == body.count(";")
    fields = [(field, type_in(header, kind)) for kind, field in declarations]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def offset_in(header, path):
    name, *fields = path.split(".")
    struct, offset = type_in(header, name), 0
    for field in fields:
        offset, struct = offset + getattr(struct, field).offset, dict(struct._fields_)[field]
    return offset


def test_each_field_is_where_the_header_has_it(header):
    assert {path: offset_in(header, path) for path in ffi.OFFSETS} == ffi.OFFSETS


def test_the_functions_that_kernels_call_have_no_further_arguments(header):
    for name in {path.split(".")[0] for path in ffi.OFFSETS if "_Args." in path}:
        last = max(at for path, at in ffi.OFFSETS.items() if path.startswith(f"{name}."))
        assert ctypes.sizeof(type_in(header, name)) == last + 8, name


def test_kernels_describe_themselves_as_the_header_asks(header):
    def number(name):
        return int(re.search(rf"{name}[ =]+(\d+)", header)[1])

    assert number("XLA_FFI_Extension_Metadata") == ffi.METADATA_EXTENSION
    assert ctypes.sizeof(type_in(header, "XLA_FFI_Api_Version")) == ffi.VERSION_BYTES
    major, minor = ffi.VERSION
    assert number("XLA_FFI_API_MAJOR") == major and number("XLA_FFI_API_MINOR") >= minor
