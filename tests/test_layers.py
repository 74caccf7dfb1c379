"""The package's layers import only downwards, and importing it disturbs nothing."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import popxl

PACKAGE = Path(popxl.__file__).parent

LEAVES = "dtypes errors utils fp8_utils quantization random_seed replica_grouping testing"
HANDLES = "context tensor tensor_location graph ir module streams remote_buffer"
LAYERS = {
    "leaves": ["_base", *LEAVES.split()],
    "core": ["core"],
    "ssa": ["ssa"],
    "xla": ["xla"],
    "lowering": ["lowering"],
    "handles": ["_build", *HANDLES.split()],
    "ops": ["ops"],
    "transforms": ["transforms"],
    "optim": ["optim"],
    "targets": ["targets"],
    "runtime": ["runtime", "session"],
    "package": ["__init__"],
}
LAYER_OF = {part: layer for layer, parts in LAYERS.items() for part in parts}
MAY_IMPORT = {layer: list(LAYERS)[: row + 1] for row, layer in enumerate(LAYERS)}
MAY_IMPORT["handles"] = ["leaves", "core", "handles"]

# Used only at call time: operators reach `popxl.ops`, and programs import `_to_device_info`.
EXCEPTIONS = {
    ("tensor.py", "popxl"),
    ("_build/operators.py", "popxl"),
    ("utils.py", "popxl.runtime.devices.info.device_for"),
}
OFF_LIMITS_FOR_ADDONS = tuple(
    "popxl.ssa popxl.lowering popxl.targets popxl.runtime popart popdist jax._src jaxlib".split()  # noqa: SIM905
)


def imports(node):
    """Yield the dotted names that the code imports when it runs."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "Imports are absolute."
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for_types_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types_only else ast.iter_child_nodes(node):
        yield from imports(child)


def layer_of(file):
    part = file.split("/")[0].removesuffix(".py")
    assert part in LAYER_OF, f"Give popxl/{file} a place in LAYERS."
    return LAYER_OF[part]


@pytest.fixture(scope="module")
def edges():
    return {
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in PACKAGE.rglob("*.py")
        for name in imports(ast.parse(path.read_text(encoding="utf-8")))
    }


def test_each_layer_imports_only_those_before_it(edges):
    def is_upwards(file, name):
        package, part, *_ = *name.split("."), "__init__"
        return package == "popxl" and LAYER_OF.get(part) not in MAY_IMPORT[layer_of(file)]

    assert {edge for edge in edges if is_upwards(*edge)} == EXCEPTIONS


def test_the_compatibility_packages_are_never_imported(edges):
    assert [edge for edge in edges if edge[1].split(".")[0] in ("popart", "popdist")] == []
    assert [edge for edge in edges if edge[1].startswith("popxl_addons")] == []


def test_the_addons_stay_above_the_compiler():
    found = {
        name
        for path in (PACKAGE.parent / "popxl_addons").rglob("*.py")
        for name in imports(ast.parse(path.read_text(encoding="utf-8")))
        if name.startswith(OFF_LIMITS_FOR_ADDONS)
    }
    assert {name.rpartition(".")[0] for name in found} == {
        "popxl.lowering.replicas.collectives",  # Declares that an op is a collective.
        "popxl.runtime.distributed",  # Lets one instance write a checkpoint.
    }


def test_the_irs_and_the_handles_import_no_jax(edges):
    files = {file for file, name in edges if name.startswith("jax")} - {"_base/jax_internals.py"}
    with_jax = set(map(layer_of, files))
    assert "ops" in with_jax
    assert with_jax.isdisjoint(["leaves", "core", "ssa", "handles"])


def test_only_the_xla_layer_takes_jaxprs_apart():
    pattern = re.compile(r"\.(eqns|invars|outvars)\b|ClosedJaxpr")
    files = [path for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert {path.parent.name for path in files} == {"xla"}


def test_the_runtime_asks_the_target_and_not_the_platform():
    pattern = re.compile(r'(?<!sys)\.platform [!=]= "')
    files = [p for p in (PACKAGE / "runtime").rglob("*.py") if pattern.search(p.read_text("utf-8"))]
    # These two describe the hardware, before there is a target.
    assert {path.name for path in files} == {"info.py", "machine.py"}


def test_private_jax_modules_are_imported_in_one_place(edges):
    private = {file for file, name in edges if name.startswith(("jax._src", "jaxlib."))}
    assert private == {"_base/jax_internals.py"}


def test_importing_and_building_start_no_backend_and_change_no_setting():
    script = """
import os, sys
import jax
from jax._src import xla_bridge

settings, environment = dict(jax.config.values), dict(os.environ)
import popxl
assert not {"torch", "popart", "popdist"} & set(sys.modules)
import popart, popdist

ir = popxl.Ir(8)
with ir.main_graph:
    popxl.transforms.autodiff(ir.create_graph(lambda x: x @ x + 1, popxl.variable([[1.0]])))

assert "torch" not in sys.modules
assert not xla_bridge.backends_are_initialized()
assert settings.items() <= dict(jax.config.values).items()
assert dict(os.environ) == environment
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
