"""Calls in a child process: results, errors, crashes, time limits, and what the child can see."""

import os
import signal
import subprocess
import sys
import time

import pytest

from dtx.errors import InputError
from dtx.subprocesses import ChildCrashed, ChildProcess, call_once

FUNCTIONS = """
import os, signal, sys, time
from dtx.errors import InputError
from dtx.subprocesses import time_limit

def refuse():
    raise InputError("a bad flag", "Give another.")

def noisy():
    for stream in (sys.stdout, sys.stderr):
        print("noise\\n" * 100_000, file=stream, flush=True)
    return sys.stdin.read()

def sleep(seconds, limit):
    with time_limit(limit):
        time.sleep(seconds)

def interrupt_parent():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    process = ChildProcess()
    yield process
    process.stop()


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_one_child_serves_many_calls_until_it_is_stopped(child):
    pid = child.call("os:getpid")
    assert child.call("operator:mul", b"ab", 1 << 20) == b"ab" * (1 << 20)
    assert child.call("os:getpid") == pid != os.getpid()
    child.stop()
    assert not is_running(pid)


def test_a_single_call_has_its_own_environment_and_leaves_no_process():
    assert call_once("os:getenv", "DTX_TEST", environment={"DTX_TEST": "set"}) == "set"
    assert not is_running(call_once("os:getpid"))


def test_a_dtx_error_is_raised_in_the_parent_and_the_child_lives_on(child):
    pid = child.call("os:getpid")
    with pytest.raises(InputError) as raised:
        child.call("functions:refuse")
    assert raised.value.lines == ["a bad flag", "  Give another."]
    assert child.call("os:getpid") == pid


def test_any_other_exception_comes_back_as_text(child):
    with pytest.raises(ChildCrashed, match="ZeroDivisionError: division by zero") as raised:
        child.call("operator:truediv", 1, 0)
    assert not raised.value.was_killed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_crash_the_next_call_gets_a_new_child(child, number):
    pid = child.call("os:getpid")
    with pytest.raises(ChildCrashed) as raised:
        child.call("signal:raise_signal", number)
    assert raised.value.was_killed == (number == signal.SIGKILL)
    assert child.call("os:getpid") != pid


def test_a_time_limit_ends_only_a_step_that_takes_too_long(child):
    child.call("functions:sleep", 0, 0.5)
    child.call("time:sleep", 0.7)
    start = time.monotonic()
    with pytest.raises(ChildCrashed, match="Timeout") as raised:
        child.call("functions:sleep", 60, 0.1)
    assert time.monotonic() - start < 30 and not raised.value.was_killed


def test_an_interrupted_call_ends_the_child(child):
    pid = child.call("os:getpid")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            child.call("functions:interrupt_parent")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not is_running(pid)


def test_the_childs_standard_streams_reach_neither_the_user_nor_the_answer(child, capfd):
    assert child.call("functions:noisy") == ""
    assert capfd.readouterr() == ("", "")


def test_the_current_directory_is_searched_only_if_it_is_on_pythonpath(
    child, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with pytest.raises(ChildCrashed, match="No module named 'functions'"):
        child.call("functions:sleep", 0, 10)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    child.call("functions:sleep", 0, 10)


def test_the_main_script_runs_once_and_its_child_ends_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from dtx.subprocesses import ChildProcess\n"
        "open(__file__ + '.log', 'a').write('ran')\n"
        "child = ChildProcess()\n"
        "print(child.call('os:getpid'))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (tmp_path / "script.py.log").read_text() == "ran"
    assert not is_running(int(done.stdout)) and not done.stderr
