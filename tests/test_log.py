import json
import os
import re
import sys

import pytest

import popart
from popxl._base import log
from tests.runtime.jobs import launch
from tests.runtime.models import finish, start_python

LEVELS = ["TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL"]


@pytest.fixture(autouse=True)
def fresh_log(monkeypatch):
    for name in ("LEVEL", "DEST", "CONFIG", "FORMAT"):
        monkeypatch.delenv(f"POPART_LOG_{name}", raising=False)
    monkeypatch.setattr(log, "_levels", log._Levels())


def shown(capfd, module="session"):
    """Log one line at each level, and return the levels that came out."""
    log = popart.getLogger(module)
    writers = (log.trace, log.debug, log.info, log.warn, log.error, log.critical)
    for level, write in zip(LEVELS, writers, strict=True):
        write(level)
    return [line.split()[-1] for line in capfd.readouterr().err.splitlines()]


def test_warnings_and_worse_are_shown_by_default(capfd):
    assert shown(capfd) == ["WARN", "ERR", "CRITICAL"]


def test_each_change_of_the_level_variable_is_honoured(capfd, monkeypatch):
    for position, level in enumerate(LEVELS):
        monkeypatch.setenv("POPART_LOG_LEVEL", level)
        assert shown(capfd) == LEVELS[position:]


@pytest.mark.parametrize(
    ("level", "first"), [("OFF", 6), ("off", 6), (" debug\n", 1), ("Error", 4), ("", 3)]
)
def test_case_and_spaces_do_not_matter_in_a_level(capfd, monkeypatch, level, first):
    monkeypatch.setenv("POPART_LOG_LEVEL", level)
    assert shown(capfd) == LEVELS[first:]


def test_an_unknown_level_warns_once_and_changes_nothing(capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", "LOUD")
    popart.getLogger().info("hidden")
    assert "Ignoring the log level 'LOUD'" in capfd.readouterr().err
    assert shown(capfd) == LEVELS[3:]
    popart.getLogger().setLevel("info ")
    popart.getLogger().setLevel("quiet")
    assert "Ignoring the log level 'quiet'" in capfd.readouterr().err
    assert shown(capfd) == LEVELS[2:]


def test_the_files_may_be_under_a_tilde(monkeypatch, tmp_path):
    (tmp_path / "log.json").write_text('{"python": "info"}')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("POPART_LOG_CONFIG", "~/log.json")
    monkeypatch.setenv("POPART_LOG_DEST", "~/log.txt")
    popart.getLogger().info("at home")
    assert (tmp_path / "log.txt").read_text().endswith("I: at home\n")


def test_set_level_reaches_every_module_or_one(capfd):
    popart.getLogger().setLevel("DEBUG")
    popart.getLogger("ir").setLevel("ERR")
    assert (shown(capfd, "session"), shown(capfd, "ir")) == (LEVELS[1:], LEVELS[4:])
    popart.getLogger().setLevel("INFO")
    assert shown(capfd, "ir") == LEVELS[2:]


def test_set_level_lasts_until_the_variable_gets_a_new_value(capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", "ERR")
    popart.getLogger().setLevel("INFO")
    assert shown(capfd) == LEVELS[2:]
    monkeypatch.delenv("POPART_LOG_LEVEL")
    assert shown(capfd) == LEVELS[2:]
    monkeypatch.setenv("POPART_LOG_LEVEL", "TRACE")
    assert shown(capfd) == LEVELS


def test_set_level_takes_only_names():
    with pytest.raises(TypeError, match="DEBUG.*not 10"):
        popart.getLogger().setLevel(10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_overrides_the_level_with_or_without_a_prefix(
    capfd, monkeypatch, tmp_path, encoding
):
    config = tmp_path / "log.json"
    config.write_text(json.dumps({"session": "TRACE", "popart:ir": "OFF"}), encoding)
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    monkeypatch.setenv("POPART_LOG_CONFIG", str(config))
    assert [shown(capfd, m) for m in ("session", "ir", "devicex")] == [LEVELS, [], LEVELS[2:]]


@pytest.mark.parametrize("content", [None, "{", "[1]", pytest.param("[" * 100_000, id="deep")])
def test_a_bad_config_warns_once(capfd, monkeypatch, tmp_path, content):
    config = tmp_path / "log.json"
    if content is not None:
        config.write_text(content)
    monkeypatch.setenv("POPART_LOG_CONFIG", str(config))
    popart.getLogger().info("hidden")
    assert re.search("Ignoring POPART_LOG_CONFIG.*log.json", capfd.readouterr().err)
    assert shown(capfd) == LEVELS[3:]


def test_the_default_line_ends_in_the_message(capfd):
    popart.getLogger().warn("100%v {done}")
    time = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z"
    pattern = rf"{time} popart:python {os.getpid()}\.\d+ W: 100%v \{{done\}}\n"
    assert re.fullmatch(pattern, capfd.readouterr().err)


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("%v", "hi"),
        ("[%^%l%$] %n 5%% %v", r"\[warning\] popart:ir 5% hi"),
        ("%-4L|%4L|%=3L|%q", r"W   \|   W\| W \|%q"),
        ("%H:%M:%S.%e %v", r"\d\d:\d\d:\d\d\.\d{3} hi"),
        ("%+", r"\[[-\d :.]+\] \[popart:ir\] \[warning\] hi"),
    ],
)
def test_format_is_an_spdlog_pattern(capfd, monkeypatch, pattern, line):
    monkeypatch.setenv("POPART_LOG_FORMAT", pattern)
    popart.getLogger("ir").warn("hi")
    assert re.fullmatch(line + "\n", capfd.readouterr().err)


def test_the_destination_can_change_and_a_file_is_truncated_once(capfd, monkeypatch, tmp_path):
    file = tmp_path / "popart.log"
    file.write_text("from an earlier process\n")
    monkeypatch.setenv("POPART_LOG_FORMAT", "%v")
    for number, destination in enumerate([file, "stdout", file, "stderr"]):
        monkeypatch.setenv("POPART_LOG_DEST", str(destination))
        popart.getLogger().warn(f"é{number}")
    assert file.read_text(encoding="utf-8") == "é0\né2\n"
    assert tuple(capfd.readouterr()) == ("é1\n", "é3\n")


def test_a_destination_that_cannot_be_opened_falls_back_to_stderr(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("POPART_LOG_DEST", str(tmp_path / "missing" / "popart.log"))
    popart.getLogger().warn("kept")
    complaint, line = capfd.readouterr().err.splitlines()
    assert "Ignoring POPART_LOG_DEST" in complaint
    assert line.endswith(" kept")


@pytest.mark.long
def test_pythons_logging_is_neither_changed_nor_obeyed():
    script = """
import logging, logging.config
import jax
names, known = logging.getLevelNamesMapping(), set(logging.root.manager.loggerDict)
from popxl._base.log import getLogger
log = getLogger()
assert names == logging.getLevelNamesMapping()
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
assert not any("popart" in name for name in set(logging.root.manager.loggerDict) - known)
logging.config.dictConfig({"version": 1})
logging.basicConfig()
logging.disable()
log.warn("once")
"""
    assert finish(start_python(script, POPART_LOG_FORMAT="%v")) == ("", "once\n")


@pytest.mark.long
def test_an_instance_that_logs_late_keeps_the_lines_of_the_others(tmp_path):
    script = """
import os, time, popart, popdist
rank, path = popdist.getInstanceIndex(), os.environ["POPART_LOG_DEST"]
while rank == 0 and not (os.path.exists(path) and os.path.getsize(path)):
    time.sleep(0.001)
for i in range(500):
    popart.getLogger().warn(f"{rank}:{i}")
"""
    variables = {"POPART_LOG_DEST": str(tmp_path / "log"), "POPART_LOG_FORMAT": "%v"}
    assert launch("--num-instances", 2, sys.executable, "-c", script, **variables)[0] == 0
    lines = (tmp_path / "log").read_text().splitlines()
    assert sorted(lines) == sorted(f"{rank}:{i}" for rank in (0, 1) for i in range(500))


@pytest.mark.long
def test_a_spawned_worker_keeps_the_lines_of_its_parent(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, popart

def say(text):
    popart.getLogger().warn(text)

if __name__ == "__main__":
    say("before")
    worker = multiprocessing.get_context("spawn").Process(target=say, args=["worker"])
    worker.start()
    worker.join()
    say("after")
""")
    variables = {"POPART_LOG_DEST": str(tmp_path / "log"), "POPART_LOG_FORMAT": "%v"}
    assert launch(tmp_path / "main.py", launcher=[sys.executable], **variables)[0] == 0
    assert (tmp_path / "log").read_text() == "before\nworker\nafter\n"
