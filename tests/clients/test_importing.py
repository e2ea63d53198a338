"""`policy import`, as a command and as a function."""

import tomllib

import pytest

from rackbank.clients import import_policy
from tests.policy import samples
from tests.real import as_json, rackbank

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blanks": lambda text: ("\n\n  " + text.replace("\n", " \t\n\n  ")).encode(),
    "coloured": lambda text: text.replace("root", "\x1b[01;31mroot\x1b[m").encode(),
    "pasted": lambda text: f"```\n$ cat it\n{text}\n$ \n```\n".encode(),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("form", samples.FILES)
def test_a_file_reads_the_same_however_it_was_saved(form, way, tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return tomllib.loads(import_policy(tmp_path / "file")["text"])

    assert read(SAVED[way](samples.FILES[form])) == read(samples.FILES[form].encode())


def test_the_policy_goes_to_stdout_and_passes_the_check(tmp_path):
    source, policy = tmp_path / "a\nname", tmp_path / "policy.toml"
    source.write_text(samples.DUMP)
    done = rackbank("policy", "import", source, "--match-users")
    assert "warning" in done.stderr
    assert done.stdout.startswith("# Imported from")
    assert "MaxWall" in done.stdout
    assert 'match = { users = ["u1"] }' in done.stdout
    policy.write_text(done.stdout)
    classes = as_json("policy", "check", policy, "--cpus", 40)["classes"]
    assert [each["cpus"] for each in classes if "{" not in each["name"]] == [30, 20, 10, 10]


def test_json_is_what_the_function_returns(tmp_path):
    (file := tmp_path / "file").write_text(samples.FAIR)
    data = as_json("policy", "import", file)
    assert data == import_policy(file)
    assert data["format"] == "yarn-fair"
    assert {"name": "batch/etl", "origin": "root.batch.etl"} in data["classes"]


def test_a_bad_file_from_a_pipe_gets_one_line_and_no_policy():
    done = rackbank("policy", "import", "/dev/stdin", input="<allocations>", expect=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert "/dev/stdin: line 1: bad XML" in done.stderr
