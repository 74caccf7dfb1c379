import importlib

import pytest

import popart
import popxl
from popxl.errors import UnsupportedError
from popxl.ops.negative_log_likelihood import REDUCTION_MAP

REFUSAL = "is not supported here.*popxl.Session"


def test_exception_types_nest_as_programs_expect():
    assert issubclass(popart.popart_runtime_error, popart.popart_exception)
    assert issubclass(popart.popart_internal_exception, popart.popart_exception)
    for name in ("popart_exception", "poplibs_exception", "poplar_application_runtime_error"):
        assert issubclass(getattr(popart, name), popart.exception)


def test_the_version_string_names_the_version():
    assert popxl.__version__ in popart.versionString()


def test_a_device_string_gives_a_detached_device_info():
    device = popxl.utils._to_device_info("ipu_model", 4)
    assert isinstance(device, popart.DeviceInfo)
    assert (device.numIpus, device.isAttached) == (4, False)


def test_reduction_types_are_those_of_the_losses():
    assert popart.ReductionType.Mean in REDUCTION_MAP.values()


@pytest.mark.parametrize("name", ["Builder", "TrainingSession"])
def test_other_names_are_refused(name):
    assert not hasattr(popart, name)
    with pytest.raises(UnsupportedError, match=f"`popart.{name}` {REFUSAL}"):
        getattr(popart, name)


def test_an_inference_session_can_be_imported_but_not_made():
    from popart import InferenceSession

    with pytest.raises(UnsupportedError, match=f"`popart.InferenceSession` {REFUSAL}"):
        InferenceSession(fnModel=b"")


def test_the_enums_have_popart_s_member_names(capfd):
    floats = {"FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "FLOAT8_143", "FLOAT8_152"}
    assert {*floats, "BOOL", "INT32", "UINT8", "COMPLEX64"} < set(popart.DataType.__members__)
    assert "FLOAT32" not in popart.DataType.__members__
    assert popart.CommGroupType.Orthogonal is not popart.CommGroupType.Consecutive
    options = popxl.Ir()._pb_ir.getSessionOptions()
    options.virtualGraphMode = popart.VirtualGraphMode.Manual
    assert options.virtualGraphMode.name == "Manual"
    assert capfd.readouterr().err == ""


def test_other_imports_are_refused():
    with pytest.raises(ImportError, match=f"`popart.torch` {REFUSAL}"):
        importlib.import_module("popart.torch.torchwriter")


def test_the_rest_of_the_internal_ir_is_refused():
    module = importlib.import_module("popart._internal.ir")
    with pytest.raises(
        NotImplementedError, match="`popart._internal.ir.Graph` is not supported here"
    ):
        module.Graph  # noqa: B018
    with pytest.raises(ImportError, match=f"`popart.Builder` {REFUSAL}"):
        from popart import Builder  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="^No module named"):
        importlib.import_module("popart_is_only_a_prefix")
