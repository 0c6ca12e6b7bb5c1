"""`--flagfile`: each line applies, or the command says which one does not and why."""

import importlib
import json

import pytest
from absl import flags

import jplace
import jplace.flags
from jplace._cli.main import main
from jplace._settings import state

PLAIN = "--engine_type=naive\n--allow_tf32_cudnn=false\n"


@pytest.fixture(autouse=True)
def _in_a_folder_and_without_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner flags").write_text("--engine_type=naive")
    yield
    withdrawn = dict.fromkeys(("engine_type", "allow_tf32_cudnn"), state.Setting(None, ""))
    state.update({state.Rank.FLAG: withdrawn})


def applied():
    return jplace.settings()["engine_type"].value, jplace.get_allow_tf32_cudnn()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip(),
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("--", ""),
        PLAIN.replace("--", "-"),
        PLAIN.replace("=", " "),
        PLAIN.replace("=", " = "),
        PLAIN.replace("\n", " "),
        PLAIN.replace("\n", " \t\n\n").replace("--", "  --"),
        PLAIN.replace("\n", "  # Was --engine_type=pooled\n"),
        "# café\n  # Indented.\n// As in C++.\n" + PLAIN,
        "--engine_type\nnaive\n--noallow_tf32_cudnn",
        "--jplace_engine_type='naive'\n--allow_tf32_cudnn=\"false\"",
        "--engine_type=pooled\n" + PLAIN,
        "--flagfile=inner flags\n  --flagfile inner flags\n--noallow_tf32_cudnn",
        "--epochs=3\n--undefok=epochs\n--flagfile=\n" + PLAIN,
    ],
)
def test_every_line_applies(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    assert main(["--version", "--flagfile=f"]) == 0
    assert applied() == ("naive", False)


def test_a_file_stands_where_its_flag_does(tmp_path, capsys):
    (tmp_path / "f").write_text(PLAIN + "--json")
    assert main(["--allow_tf32_cudnn", "--flagfile", "f", "info", "--engine_type=pooled"]) == 0
    found = json.loads(capsys.readouterr().out)["settings"]
    assert (found["engine_type"]["value"], found["allow_tf32_cudnn"]["value"]) == ("pooled", False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLAIN.encode("utf-16"), "'f' cannot be read: line 1 is not UTF-8. Save it as UTF-8"),
        (PLAIN.encode("utf-16-le"), "f, line 1: It has a NUL byte"),
        ((PLAIN + "# café").encode("latin-1"), "line 3 is not UTF-8"),
        (b"\n--engine_typ=naive", "f, line 2: '--engine_typ' is not a flag. Did you mean"),
        (b"--engine_type=naive\ntrain.py", "line 2: '--train.py' is not a flag"),
        (b"--\n--engine_type=naive", "line 1: '--' is not a flag. See"),
        (b"[settings]\nengine_type=naive", "line 1: '--[settings]' is not a flag"),
        (b"--allow_tf32_cudnn\nfalse", "line 2: '--false' is not a flag"),
        (b"--engine_type=naive pooled", "line 1: engine_type='naive pooled' is not an engine"),
        (b"--engine_type\n--json", "line 1: Missing value for --engine_type"),
        (b"--engine_type", "line 1: Missing value for --engine_type"),
        (b"--flagfile", "line 1: Missing value for --flagfile"),
        (b"--engine_type=naive\n--flagfile=./f", "line 2: 'f' includes itself"),
        (b"--flagfile=gone", "line 1: The flags file 'gone' cannot be read: No such file"),
        (b"--flagfile=.", "'.' cannot be read: Is a directory"),
    ],
)
def test_what_cannot_be_read_is_a_usage_error_and_applies_nothing(tmp_path, capsys, data, message):
    (tmp_path / "f").write_bytes(data)
    assert main(["--flagfile=f", "--version"]) == 2
    captured = capsys.readouterr()
    assert message in captured.err and captured.err.count("\n") == 1 and not captured.out
    assert applied() == ("per_device", True)


def test_the_module_of_flags_can_be_reloaded():
    flag = flags.FLAGS["jplace_engine_type"]
    try:
        flag.parse("pooled")
        importlib.reload(jplace.flags)
        assert flags.FLAGS["jplace_engine_type"].value == "pooled"
        flag.parse("naive")
        flags.FLAGS.validate_all_flags()
        assert jplace.settings()["engine_type"].value == "naive"
    finally:
        flag.unparse()
