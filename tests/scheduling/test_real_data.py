"""Jobs with inputs, outputs and speculative attempts, on real agents that all stay up."""

import contextlib
import hashlib
import os
import random
from pathlib import Path

import pytest

from rackbank.agents.children.runner import parse_progress
from rackbank.clients import BadInput, Jobs, Locations
from tests.name_node import content_of, fault, serving_hdfs
from tests.real import as_json, eventually, rackbank

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_cluster")]
NODES = ["r1n1", "r1n2", "r2n1", "r2n2"]
DIGEST = ["sh", "-c", 'md5sum <"$RACKBANK_INPUT" | cut -c-32']
CAT = ["sh", "-c", 'cat "$RACKBANK_INPUT"']
OFFSET_AND_WORDS = ["sh", "-c", 'echo $RACKBANK_OFFSET $(cat "$RACKBANK_INPUT")']


def run(*arguments, **options):
    return rackbank("run", "--class", "batch", *arguments, **options)


def noise(length, seed=0):
    return random.Random(seed).randbytes(length)


def digest(content):
    return hashlib.md5(content).hexdigest()


def copies_of(content):
    files = Path(os.environ["RACKBANK_CLUSTER"]).glob("members/*/cache/files/*")
    copies = []
    for path in (each for each in files if not each.suffix):
        with contextlib.suppress(FileNotFoundError):  # It was evicted meanwhile.
            copies += [path] if path.read_bytes() == content else []
    return copies


def test_each_file_of_a_folder_has_its_tasks_and_keeps_its_name(tmp_path):
    names = ["a b;$x.txt", "empty", "sub/é.gz"]
    (tmp_path / "in/sub").mkdir(parents=True)
    for name, text in zip(names, ["one", "", "two"], strict=True):
        (tmp_path / "in" / name).write_text(text)
    script = 'echo "$RACKBANK_TASK|$RACKBANK_SOURCE|${RACKBANK_INPUT##*/}|$(cat "$RACKBANK_INPUT")"'
    done = run("--input=in", "--tasks=2", "sh", "-c", script, cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == [
        f"{2 * place + each}|{tmp_path}/in/{name}|{Path(name).name}|{text}"
        for place, (name, text) in enumerate(zip(names, ["one", "", "two"], strict=True))
        for each in (0, 1)
    ]
    in_cluster = Path(os.environ["RACKBANK_CLUSTER"]).glob
    eventually(lambda: not list(in_cluster("members/*/cache/open/*/*")))


def test_a_hot_file_leaves_remote_storage_once_and_its_copies_are_located(web_server):
    url = web_server.put("hot é", content := noise(5_000_000))
    script = f"{DIGEST[2]}; sleep 0.3"
    assert run("--input", url, "--tasks=24", "sh", "-c", script).stdout.split() == 24 * [
        digest(content)
    ]
    assert run("--input", url, "--only=r2n2", *DIGEST).stdout.strip() == digest(content)
    assert web_server.reads == {"hot é": 1}
    eventually(lambda: len(as_json("locate", url)["blocks"][0]["nodes"]) > 1)
    assert as_json("locate", url)["blocks"][0]["encoding"] == "cached"


def test_tasks_go_to_registered_files_and_read_them_in_place(tmp_path):
    for node in NODES:
        (tmp_path / node).write_text(node)
        Locations().add_blocks(tmp_path / node, name=f"/homes/{node}", node=node)
    eventually(lambda: len(Locations().get_block_info("/homes")) == 4)
    done = run("--input=/homes", "sh", "-c", "echo $RACKBANK_NODE $RACKBANK_INPUT")
    assert sorted(done.stdout.splitlines()) == [f"{node} {tmp_path / node}" for node in NODES]
    assert run("--input=/homes/r1n1", "--only=r2n1", *CAT).stdout == "r1n1"
    (tmp_path / "r1n1").write_text("R1N1")
    assert run("--input=/homes/r1n1", "--only=r2n1", *CAT).stdout == "R1N1"
    (tmp_path / "r1n2").write_text("r1")
    done = run("--input=/homes", *CAT, expect=1)
    assert "1 of 4 tasks failed" in done.stderr
    assert "its size isn't what was registered" in done.stderr


def test_a_registered_file_is_split_by_its_blocks_and_a_gap_is_refused(tmp_path):
    (tmp_path / "whole").write_text("aaaabbbbcc")
    Locations().add_blocks(tmp_path / "whole", name="/split/x", block_size=4, node="r1n2")
    Locations().add_blocks(tmp_path / "whole", name="/gap/x", offset=10, node="r1n2")
    eventually(lambda: Locations().get_block_info("/gap"))
    done = run("--input=/split", *OFFSET_AND_WORDS)
    assert sorted(done.stdout.splitlines()) == ["0 aaaa", "4 bbbb", "8 cc"]
    assert "no live member has a part of" in run("--input=/gap", "true", expect=1).stderr


def test_tasks_get_whole_lines_of_a_registered_file_wherever_they_run(tmp_path):
    (tmp_path / "n").write_text("1000\n2000\n30000000000000000\n4\n")
    Locations().add_blocks(tmp_path / "n", name="/lines/n", block_size=8, node="r1n2")
    Locations().add_blocks(tmp_path / "n", name="/lines/n.gz", block_size=8, node="r1n2")
    eventually(lambda: len(Locations().get_block_info("/lines")) == 8)
    for node in ("r1n2", "r2n1"):
        done = run("--input=/lines", "--only", node, *OFFSET_AND_WORDS)
        assert sorted(done.stdout.splitlines()) == [
            *("0 1000 2000", "0 1000 2000 30000000000000000 4"),
            *("10 30000000000000000", "24", "28 4"),
        ]


@pytest.mark.parametrize("homes", [["r1n1", "r2n1", "r1n2", "r2n1"], ["r1n2"] * 4])
def test_lines_and_archives_that_were_registered_in_parts_are_joined(tmp_path, homes):
    text, folder = "1000\n2000\n30000000000000000\n4\n", f"/parts-{homes[0]}"
    for node, start in zip(homes, range(0, len(text), 8), strict=True):
        (part := tmp_path / str(start)).write_text(text[start : start + 8])
        for name in ("n", "n.gz"):
            Locations().add_blocks(part, name=f"{folder}/{name}", offset=start, node=node)
    eventually(lambda: len(Locations().get_block_info(folder)) == 8)
    for node in ("r1n2", "r2n2"):
        done = run("--input", folder, "--only", node, *OFFSET_AND_WORDS)
        assert sorted(done.stdout.splitlines()) == [
            *("0 1000 2000", "0 1000 2000 30000000000000000 4"),
            *("10 30000000000000000", "24", "28 4"),
        ]


def test_a_file_in_hdfs_is_split_into_exact_blocks_on_request(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    path = "/d/a b+c%é?"
    with serving_hdfs() as hdfs:
        url = hdfs.url.replace("http", "webhdfs") + path
        done = run("--input", url, "--exact-blocks", *OFFSET_AND_WORDS)
        assert len(run("--input", f"{hdfs.url}/webhdfs/v1/d", "sh", "-c", "echo").stdout) == 7
    expected = [f"{at} {content_of(path)[at : at + 100]}" for at in (0, 100, 200)]
    assert sorted(done.stdout.splitlines()) == expected


def test_tasks_get_whole_lines_from_hdfs_through_a_change_of_name_node(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    standby, options = (403, fault("StandbyException")), {"files": {"/n": "10\n20\n30\n"}}
    with serving_hdfs(block=4, **options) as first, serving_hdfs(block=4, **options) as second:
        monkeypatch.setenv("HADOOP_RACKBANK_NAME_NODES", f"{first.url},{second.url}")
        script = f"{OFFSET_AND_WORDS[2]}; until [ -e go ]; do sleep 0.05; done"
        inputs = f"{first.url}/webhdfs/v1/n"
        job = Jobs().submit(
            "batch", ["sh", "-c", script], inputs=inputs, parallel=1, directory=tmp_path
        )["id"]
        eventually(lambda: rackbank("logs", job).stdout)
        first.reply, second.passing = standby, {"GETFILESTATUS": [standby] * 2}
        (tmp_path / "go").touch()
        assert Jobs().wait(job)["succeeded"] == 3
    assert sorted(rackbank("logs", job).stdout.splitlines()) == ["0 10 20", "6 30", "9"]
    assert not second.passing["GETFILESTATUS"]


def test_fsspec_reads_and_writes(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/x").write_text("hello")
    flags = f"--input=local://{tmp_path}/in", f"--output=local://{tmp_path}/out"
    run(*flags, "sh", "-c", 'rev "$RACKBANK_INPUT" >"$RACKBANK_OUTPUT"')
    assert {p.name: p.read_text().strip() for p in (tmp_path / "out").iterdir()} == {"0": "olleh"}


def test_a_copy_is_not_used_after_a_change_that_keeps_its_size_and_mtime(tmp_path):
    (path := tmp_path / "x").write_text("old")
    assert run("--input", path, "--only=r1n1", *CAT).stdout == "old"
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for node in ("r1n2", "r1n1"):
        assert run("--input", path, "--only", node, *CAT).stdout == "new"


def test_a_server_that_reports_no_changes_is_read_afresh_by_each_job(web_server):
    web_server.has_etags = web_server.has_ranges = False
    for text in ("old", "new"):
        assert run("--input", web_server.put("x", text.encode()), *CAT).stdout == text


def test_a_urls_secrets_are_sent_and_never_shown(web_server):
    url, web_server.secret = web_server.put("x", b"hello"), "Basic YW5uOnNAaA=="
    assert run("--input", url.replace("//", "//ann:s%40h@") + "?key=k3y", *CAT).stdout == "hello"
    refused = run("--input", url.replace("//", "//ann:wr0ng@") + "?key=k3y", *CAT, expect=2).stderr
    assert f"{url}: HTTP 401" in refused
    assert "wr0ng" not in refused
    assert "k3y" not in refused + str(eventually(lambda: as_json("locate", "/http")))


@pytest.mark.parametrize("reader", ["r1n1", "r2n1"])
def test_a_corrupt_copy_is_neither_used_nor_passed_on(web_server, reader):
    url = web_server.put(reader, content := noise(300_000, reader))
    run("--input", url, "--only=r1n1", "true")
    for copy in copies_of(content):
        copy.chmod(0o644)
        copy.write_bytes(content[:-1] + b"!")
    assert run("--input", url, "--only", reader, *DIGEST).stdout.strip() == digest(content)


def test_a_missing_or_truncated_input_fails_its_own_task_alone(web_server):
    urls = [web_server.put(name, noise(600_000, name)) for name in ("sound", "once", "always")]
    web_server.faults = {"once": ["cut"], "always": ["cut"] * 99}
    flags = [f"--input={url}" for url in (*urls, urls[0] + "-not")]
    done = run(*flags, *DIGEST, expect=1)
    assert sorted(done.stdout.split()) == sorted(
        digest(web_server.files[n]) for n in ("sound", "once")
    )
    assert "2 of 4 tasks failed" in done.stderr
    assert "always: it ended after 300,000 of 600,000 bytes" in done.stderr
    assert "warning: input" in done.stderr
    assert "couldn't start: its input " + urls[0] + "-not: HTTP 404" in done.stderr


def test_outputs_appear_whole_and_only_of_tasks_that_succeed(tmp_path):
    script = """case $RACKBANK_TASK in
        1) echo half >"$RACKBANK_OUTPUT"; exit 3;;
        2) ;;
        3) mkdir -p "$RACKBANK_OUTPUT/sub";;
        *) head -c 3M /dev/zero >"$RACKBANK_OUTPUT";;
    esac"""
    flags = "--tasks=11", "--output", (out := tmp_path / "new/out")
    done = run(*flags, "sh", "-c", script, expect=1, umask=0o077)
    assert done.stderr.count("it left no file at $RACKBANK_OUTPUT") >= 2
    written = {path.name: (path.stat().st_size, path.stat().st_mode) for path in out.iterdir()}
    assert written == {f"{task:02}": (3 << 20, 0o100600) for task in (0, *range(4, 11))}


@pytest.mark.parametrize("reports", [True, False])
def test_a_straggler_is_superseded_and_only_the_winners_output_is_shown(tmp_path, reports):
    script = f"""
        if test $RACKBANK_TASK = 2 && mkdir '{tmp_path}/once' 2>/dev/null; then
            echo loser; {"echo 1% >$RACKBANK_PROGRESS;" * reports} sleep 100
        fi
        echo $RACKBANK_TASK"""
    done = run("--tasks=4", "--speculate", "sh", "-c", script)
    assert (sorted(done.stdout.split()), done.stderr) == ([*"0123"], "")


def test_progress_alone_is_enough_for_a_speculative_attempt(tmp_path):
    """The others end only after the second attempt has, so only progress can trigger it."""
    script = f"""cd '{tmp_path}'
        if test $RACKBANK_TASK != 0; then
            echo 9/10 >$RACKBANK_PROGRESS; until test -e over; do sleep 0.1; done
        elif mkdir once 2>/dev/null; then echo 0.01 >$RACKBANK_PROGRESS; sleep 100
        else touch over; fi"""
    run("--tasks=3", "--speculate", "--time-limit=40", "sh", "-c", script)
    assert (tmp_path / "over").exists()


@pytest.mark.parametrize(
    ("text", "progress"),
    [
        *[(text, 0.4) for text in (b"0.4", b"0,4\r\n", b"40%", b"2/5\n", b"0.1\n0.4\n")],
        *[(text, None) for text in (b"", b"nan", b"1/0", b"-1", b"40", b"half", b"\xff")],
    ],
)
def test_how_progress_is_written(text, progress):
    assert parse_progress(text) == progress


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input=/no/such"], "No such file or directory; if it is only on some nodes' disks"),
        (["--input="], "an empty name"),
        (["--input=/dev/null"], "no ordinary file"),
        (["--input=empty"], "there is no file in"),
        (["--input=nope://x"], "fsspec knows no nope://"),
        (["--input=http://"], "no host given"),
        (["--input=http://[x/y"], "Invalid IPv6 URL"),
        (["--input=webhdfs://"], "write a name node as"),
        (["--input=file", "--together"], "doesn't go with --input"),
        (["--input=file", "--input=file", "--tasks=1000000"], "tasks for all inputs"),
        (["--output=file/x"], "outputs need a folder"),
        (["--output=http://127.0.0.1/x"], "can't be written by HTTP"),
    ],
)
def test_what_can_never_work_is_refused_at_once(tmp_path, flags, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    assert words in run(*flags, "true", expect=2, cwd=tmp_path).stderr


def test_an_empty_list_of_inputs_is_not_taken_for_none():
    with pytest.raises(BadInput, match="empty"):
        Jobs().submit("batch", ["true"], inputs=[])


def test_a_path_means_what_it_does_to_the_kernel_and_a_bad_entry_fails_alone(tmp_path):
    (tmp_path / "real/sub").mkdir(parents=True)
    (tmp_path / "real/f").write_text("real")
    (tmp_path / "real/loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("real/sub")
    done = run("--input=link/..", *CAT, cwd=tmp_path, expect=1)
    assert done.stdout == "real"
    assert f"input {tmp_path}/real/loop: Too many levels" in done.stderr


def test_nothing_stays_of_what_a_task_leaves_beside_its_output(tmp_path):
    script = 'echo hi >"$RACKBANK_OUTPUT"; cp "$RACKBANK_OUTPUT" "$RACKBANK_OUTPUT.tmp"'
    job = Jobs().submit("batch", ["sh", "-c", script], output=tmp_path)["id"]
    assert Jobs().wait(job)["state"] == "succeeded"
    assert (tmp_path / "0").read_text() == "hi\n"
    in_cluster = Path(os.environ["RACKBANK_CLUSTER"]).glob
    eventually(lambda: not list(in_cluster(f"members/*/cache/open/*/{job}*")))


@pytest.mark.parametrize("url", ["memory://x", "nosuch://x"])
def test_an_output_that_cant_be_kept_is_refused_at_once(url):
    assert url[:6] in run("--output", url, "true", expect=2).stderr


def test_a_url_that_couldnt_be_seen_at_submission_shares_no_copy(web_server):
    web_server.has_etags = False
    for text in (b"old", b"new"):
        url = web_server.put("late", text)
        del web_server.files["late"]
        job = Jobs().submit("batch", CAT, inputs=url, unchecked=True, retries=100, only="r1n2")
        web_server.put("late", text)
        assert rackbank("logs", "-f", job["id"]).stdout == text.decode()


def test_a_password_follows_a_redirect_only_within_its_origin(web_server):
    url = web_server.put("a%20b.txt", b"").replace("//", "//me:pw@")
    web_server.put("new", b"found")
    web_server.secret, web_server.redirects["a b.txt"] = "Basic bWU6cHc=", "/new"
    script = f'{CAT[2]}; echo " ${{RACKBANK_INPUT##*/}}"'
    assert run("--input", url, "sh", "-c", script).stdout == "found a b.txt\n"
    web_server.redirects["a b.txt"] = f"http://localhost:{web_server.server_port}/new"
    assert "HTTP 401" in run("--input", url, "true", expect=2).stderr
