"""WebHDFS against a mock that follows Hadoop's manual, and a central server."""

import contextlib

import pytest

from rackbank.agents.storage.blocks import CentralServer, mounted_server
from rackbank.agents.storage.webhdfs import WebHdfsClient, split_url
from rackbank.clients import BadInput, Failure, open_storage
from tests.name_node import fault, serving_hdfs
from tests.real import as_json, free_port


@pytest.fixture
def name_node(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with contextlib.ExitStack() as servers:
        yield lambda **options: servers.enter_context(serving_hdfs(**options))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_folder_is_walked_page_by_page_on_new_and_old_name_nodes(name_node, is_old):
    blocks = open_storage(name_node(is_old=is_old).url).get_block_info("/")
    assert [block[:4] for block in blocks] == [
        *(
            ("/d/a b+c%é?", at, size, "replicated")
            for at, size in [(0, 100), (100, 100), (200, 50)]
        ),
        ("/d/sub/coded", 0, 100, "6 of 9"),
        ("/d/x", 0, 10, "replicated"),
        ("/d/y", 0, 10, "replicated"),
    ]
    assert {block.nodes for block in blocks} == {("dn1",)}


def test_the_command_takes_a_url_and_a_range_and_needs_no_cluster(name_node):
    url = name_node().url.replace("http", "webhdfs") + "/d/a b+c%é?"
    blocks = as_json("locate", url, "--range", "100:201")["blocks"]
    assert [(block["offset"], block["nodes"]) for block in blocks] == [
        (100, ["dn1"]),
        (200, ["dn1"]),
    ]


def test_a_standby_or_dead_name_node_is_passed_over_once_and_a_redirect_is_followed(name_node):
    standby, gateway = (
        name_node(reply=(403, fault("StandbyException"))),
        name_node(redirect=name_node().url),
    )
    storage = WebHdfsClient([f"http://127.0.0.1:{free_port()}", standby.url, gateway.url])
    assert len(storage.get_block_info("/d")) == 6
    assert len(standby.asked) == 1


def test_the_user_or_a_token_says_who_asks(name_node, monkeypatch):
    server = name_node()
    monkeypatch.setenv("HADOOP_USER_NAME", "etl")
    WebHdfsClient([server.url]).get_block_info("/d/empty")
    monkeypatch.setenv("RACKBANK_HDFS_TOKEN", "t0k+n")
    WebHdfsClient([server.url]).get_block_info("/d/empty")
    assert server.asked == [
        {"op": "GETFILESTATUS", "user.name": "etl"},
        {"op": "GETFILESTATUS", "delegation": "t0k+n"},
    ]


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({}, 'has no "/nowhere"'),
        ({"reply": (403, fault("AccessControlException", "denied\nat Java"))}, "denied; ask as a"),
        ({"reply": (401, "<html>")}, "delegation token"),
        ({"reply": (403, fault("StandbyException"))}, "isn't active"),
        ({"reply": (200, "<html>")}, "not a WebHDFS reply"),
        ({"reply": (200, "[]")}, "doesn't answer as WebHDFS does"),
        ({"redirect": "file://"}, "HTTP 307"),
    ],
)
def test_each_error_names_its_cause(name_node, behaviour, message):
    with pytest.raises(Failure, match=message):
        open_storage(name_node(**behaviour).url).get_block_info("/nowhere")


def test_urls():
    assert split_url("swebhdfs://nn") == ("https://nn:9871", "/")
    assert split_url("https://gate:8443/knox/webhdfs/v1/a") == ("https://gate:8443/knox", "/a")
    for url in ("hdfs://nn:8020/a", "webhdfs:///a", "http://nn:port/", "http://me:secret@nn/"):
        with pytest.raises(BadInput, match="webhdfs://HOST"):
            split_url(url)


def test_a_central_server_has_each_file_whole(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/f").write_text("12345")
    (tmp_path / "loop").symlink_to(tmp_path)
    server = CentralServer("nfs1")
    assert server.get_block_info(str(tmp_path)) == [
        (f"{tmp_path}/sub/f", 0, 5, "replicated", ("nfs1",))
    ]
    assert server.get_block_info(str(tmp_path), (5, None)) == []
    with pytest.raises(Failure, match="No such file"):
        server.get_block_info(f"{tmp_path}/g")


def test_the_server_of_a_mount_is_found_unless_a_local_disk_hides_it(tmp_path):
    (mounts := tmp_path / "mounts").write_text(
        "/dev/a / ext4 rw\nnfs1:/x /my\\040home nfs4 rw\n/dev/b /my\\040home/tmp ext4 rw\n"
        "[fd00::1]:/ /six nfs rw\n//win/share /win cifs rw\n"
    )
    found = [mounted_server(path, mounts) for path in ("/my home/f", "/six", "/win/f")]
    assert [each.server for each in found] == ["nfs1", "fd00::1", "win"]
    assert (
        mounted_server("/my home/tmp/f", mounts) is mounted_server("/my homework", mounts) is None
    )
