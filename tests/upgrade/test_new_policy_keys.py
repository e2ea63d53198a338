"""A policy that release 0.5.0 can't read, in a cluster that still has a member of that release."""

import re

import pytest

from rackbank.clients import Failure
from tests.real import eventually
from tests.upgrade.cluster import CHECKOUT, MixedCluster, build_package, export_commit
from tests.upgrade.test_rolling_upgrade import RELEASES, wait_for_one_tree

pytestmark = [pytest.mark.slow, pytest.mark.cgroups]

POLICY = "[jobs]\nenabled = true\nroot = true\n[classes.web]\n[classes.bio]\nmax = 8\n"
TEMPLATE = POLICY + '[classes."bio/{user}"]\n'
UNREADABLE = [
    TEMPLATE,
    POLICY + '[classes."{group}/{user}"]\n',
    'half_life = "7d"\n' + POLICY,
    POLICY + 'half_life = "7d"\n',
    POLICY + 'max_over = "10m"\n',
    POLICY + 'node_memory_max = "25%"\n',
    POLICY + "[notices]\nterminal = true\n",
]


def test_an_old_member_keeps_the_old_policy_and_is_named(tmp_path):
    old = build_package(export_commit(RELEASES["0.5.0"], tmp_path / "source"), tmp_path / "old")
    new = build_package(CHECKOUT, tmp_path / "new")
    (file := tmp_path / "policy.toml").write_text(POLICY)

    def apply(text):
        file.write_text(text)
        return cli.json("policy", "apply", file)

    def versions():
        return [(each["versions"] or {}).get("policy") for each in members().values()]

    def members():
        return {each["name"]: each for each in cli.json("status")["members"]}

    def managers():
        return {each["domain"]: each["member"] for each in cli.json("status")["managers"]}

    def class_on(node):
        script = "echo $RACKBANK_CLASS"
        return cli.run("run", "--class=bio", f"--only={node}", "--", "sh", "-c", script).strip()

    cluster = MixedCluster(tmp_path, old, new, file)
    cli, straggler = cluster.new_cli, cluster.nodes["n3"]
    for name in "n1", "n2":
        cluster.nodes[name].installation.install(new)
    with cluster:
        wait_for_one_tree(cluster, cli)
        for text in UNREADABLE:
            with pytest.raises(Failure, match=r"release 0\.5\.0 can't read this .* upgrade n3"):
                apply(text)
        assert versions() == [1, 1, 1]

        straggler.stop()
        eventually(lambda: members()["n3"]["state"] != "alive")
        planned = cli.json("policy", "plan", file)
        assert re.search(r"0\.5\.0 .* upgrade n3", "\n".join(planned["warnings"]))
        for text in reversed(UNREADABLE):
            assert re.search(r"0\.5\.0 .* upgrade n3", "\n".join(apply(text)["warnings"]))
        latest = 1 + len(UNREADABLE)

        straggler.start()
        wait_for_one_tree(cluster, cli)
        eventually(lambda: versions() == [latest, latest, 1])
        assert "n3 still obey an earlier policy" in cli.warnings("status")
        assert class_on("n1") == "bio/root"
        job = cli.run("submit", "--class=bio", "--only=n3", "true").strip()
        eventually(lambda: "refused by n3" in cli.run("jobs", job))

        cluster.nodes["n1"].stop()  # The old member takes the root's seat, but can't keep it.
        eventually(lambda: managers().get("/") == "n2", seconds=60)
        assert class_on("n2") == "bio/root"
        cluster.nodes["n1"].start()
        wait_for_one_tree(cluster, cli)

        straggler.upgrade(new)
        eventually(lambda: versions() == [latest] * 3)
        eventually(lambda: cli.json("jobs", job)["jobs"][0]["state"] == "succeeded", seconds=60)
    for node in cluster.nodes.values():
        assert not re.search("Traceback|file_set_aside|reason=malformed", node.log.read_text())
