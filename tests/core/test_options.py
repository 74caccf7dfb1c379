import pytest

import popxl
from popxl.errors import UnsupportedError


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    monkeypatch.delenv("POPART_CACHE_DIR", raising=False)


def new_options():
    return popxl.Ir()._pb_ir.getSessionOptions()


def test_tuning_is_stored_silently_and_per_ir(capfd):
    ir = popxl.Ir()
    options = ir._pb_ir.getSessionOptions()
    options.numIOTiles += 64
    options.partialsTypeMatMuls = "half"
    options.engineOptions["target.extendedMemory"] = "true"
    options.convolutionOptions["partialsType"] = "half"
    options.enableFloatingPointChecks = False
    assert ir._pb_ir.getSessionOptions() is options
    assert (options.numIOTiles, options.convolutionOptions) == (64, {"partialsType": "half"})
    other = new_options()
    assert (other.numIOTiles, other.engineOptions, other.convolutionOptions) == (0, {}, {})
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("enableGradientAccumulation", "Use `ops.repeat`"),
        ("enableEngineCashing", "Did you mean `enableEngineCaching`"),
        ("turbo", "unknown"),
    ],
)
def test_an_option_that_would_matter_or_is_unknown_warns_once(capfd, name, warning):
    options = new_options()
    for _ in range(2):
        setattr(options, name, True)
    assert getattr(options, name) is True
    (line,) = capfd.readouterr().err.splitlines()
    assert name in line
    assert warning in line


def test_an_unknown_option_that_was_never_set_cannot_be_read():
    with pytest.raises(UnsupportedError, match="`turbo` is not supported here.*cachePath"):
        _ = new_options().turbo


def test_the_replica_count_is_an_option():
    ir = popxl.Ir(2)
    options = ir._pb_ir.getSessionOptions()
    assert (options.enableReplicatedGraphs, options.replicatedGraphCount) == (True, 2)
    options.replicatedGraphCount = 4
    with pytest.raises(ValueError):
        options.replicatedGraphCount = 0
    assert (ir.replication_factor, ir.instance_replication_factor) == (4, 4)
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 8
    assert (ir.replication_factor, ir.instance_replication_factor) == (8, 4)


def test_the_cache_variables_are_read_when_the_ir_is_made(capfd, monkeypatch):
    early = new_options()
    monkeypatch.setenv("POPART_CACHE_DIR", "theirs")
    assert not early.enableEngineCaching
    assert (new_options().enableEngineCaching, new_options().cachePath) == (True, "theirs")
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("POPXL_CACHE_DIR", "ours")
    assert new_options().cachePath == "ours"
    assert "overrides POPART_CACHE_DIR" in capfd.readouterr().err
