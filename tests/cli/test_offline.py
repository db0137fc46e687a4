"""What the command does with no server."""

import json
import os
import subprocess
import sys

import click
import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from mesh.cli import main, terminal
from mesh.cli.options import Duration, option
from tests.support import ROOT, free_port

SAMPLE = ROOT / "tests/resources/sample.yaml"
COMMANDS = main.list_commands(None)


def mesh(*words, **options):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_also_a_variable_and_the_help_says_so(name):
    result = mesh(name, "--help")
    assert result.exit_code == 0
    for parameter in main.get_command(None, name).params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            assert "MESH_" in str(parameter.envvar), parameter.opts
            assert parameter.show_envvar


def test_a_flag_beats_its_variable_and_service_links_are_ignored():
    @click.command()
    @option("--metrics-port", default=1)
    def show(metrics_port):
        click.echo(metrics_port, nl=False)

    def port(value, *flags):
        return CliRunner().invoke(show, flags, env={"MESH_METRICS_PORT": value}).output

    assert [port("2"), port("2", "--metrics-port=3"), port("tcp://10.0.0.1:4")] == ["2", "3", "1"]


@pytest.mark.parametrize("name", ["get", "apply", "infer", "backup"])
def test_client_commands_import_nothing_heavy(name):
    program = (
        "import sys, mesh.cli, mesh.client; mesh.cli.main.get_command(None, sys.argv[1]);"
        "print(*{'numpy', 'aiohttp', 'sklearn', 'lightkube', 'mesh.core'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, name]).split() == []


def test_validate_reads_standard_input():
    result = mesh("validate", "-f", "-", input=SAMPLE.read_text().encode("utf-16"))
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1] == "inferenceservice/iris is valid"


def test_warnings_fail_only_when_strict():
    typo = SAMPLE.read_text().replace("maxReplicas", "maxReplica")
    lenient = mesh("validate", "-f", "-", input=typo)
    assert lenient.exit_code == 0 and "did you mean maxReplicas?" in lenient.stderr
    assert mesh("validate", "-f", "-", "--strict", input=typo).exit_code == 1


def test_input_without_objects_is_an_error():
    result = mesh("validate", "-f", "-", input="# empty\n")
    assert result.exit_code == 1 and "error: found no ServingRuntime" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("aply", "did you mean apply?"),
        ("apply", "-f FILE"),
        ("get", "name a kind"),
        ("get isvcc", "did you mean isvc?"),
        ("get isvc/a b", "either KIND NAME"),
        ("get all -w", "one kind"),
        ("delete isvc", "names or --all"),
        ("delete isvc a --all", "names or --all"),
        ("delete isvc a -f m.yaml", "cannot be combined"),
        ("wait isvc a --for ready", "condition=NAME"),
        ("wait isvc a --timeout soon", "not a duration"),
        ("infer a -d [1] -f r.json", "either --data or --filename"),
    ],
)
def test_wrong_usage_exits_2_with_the_fix(words, cause):
    result = mesh(*words.split(), env={"MESH_ADDRESS": f"127.0.0.1:{free_port()}"})
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("get pods", "nothing is listening at 127.0.0.1:"),
        ("wait isvc a", "start `mesh up`"),
        ("infer a -d [1]", "start `mesh up`"),
        ("get pods --address http://127.0.0.1:1", "must be HOST:PORT"),
        ("get pods --ca junk", "junk holds no PEM certificate"),
        ("get pods --cert junk", "given together"),
        ("get pods --token-file junk", "one line"),
        ("apply -f missing.yaml", "missing.yaml: No such file"),
        ("restore missing", "missing: No such file"),
        ("backup missing/file", "missing: No such file"),
    ],
)
def test_a_failure_is_one_line_and_exit_1(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text("two\nlines")
    result = mesh(*words.split(), env={"MESH_ADDRESS": f"127.0.0.1:{free_port()}"})
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert line.startswith("error: ") and cause in line


def test_a_failed_backup_leaves_the_last_one(tmp_path):
    (tmp_path / "backup").write_text("last")
    result = mesh("backup", tmp_path / "backup", "--address", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 1
    assert [file.read_text() for file in tmp_path.iterdir()] == ["last"]


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mesh", "validate", "-f", SAMPLE]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("90", 90), ("1m30s", 90), ("1.5h", 5400), ("250ms", 0.25)]
)
def test_durations(text, seconds):
    assert Duration().convert(text, None, None) == seconds


@given(st.text() | st.text("\x1b\x7f\x85\x9b\u202e\u2028\n\r é\U000e0001"))
def test_any_text_prints_without_control_characters_and_reads_back(text):
    value = {text: [text]}
    assert terminal.visible(text).isprintable()
    for printed, load in (
        (terminal.as_json(value), json.loads),
        (terminal.as_yaml(value), yaml.safe_load),
    ):
        assert printed.replace("\n", "").isprintable()
        assert load(printed + "\n") == value
