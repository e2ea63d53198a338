"""What the Helm chart renders, and what its pods make of that."""

import json
import subprocess
from dataclasses import replace

import pytest
import yaml

from rackbank import __version__
from rackbank.agents.cluster_folder import new_document
from rackbank.agents.kubernetes.chart import read_values, write_cluster_folder
from rackbank.clients import BadInput, Failure
from rackbank.clients.cli.agent import agent
from rackbank.clients.cli.status import observe_mode_hint
from rackbank.hierarchy.documents.keys import BadSignature
from tests.kubernetes.rendering import CHART, helm_template, mount_chart_volume, pod_spec, render

pytestmark = pytest.mark.needs("helm")
AGENT, CHECK, APPLY = (
    ("DaemonSet", "rackbank"),
    ("Job", "rackbank-check"),
    ("Job", "rackbank-apply"),
)


@pytest.fixture(scope="module")
def objects():
    return render()


def folder_of(objects, pod, tmp_path):
    chart = mount_chart_volume(objects, *pod, tmp_path / f"{pod[1]}-chart")
    return write_cluster_folder(chart, tmp_path / pod[1])


def test_it_lints_and_names_this_release():
    subprocess.run(["helm", "lint", "--strict", CHART], check=True, capture_output=True)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_it_can_only_read_pods_and_nodes(objects):
    rules = [rule for each in objects.values() for rule in each.get("rules", ())]
    granted = {(kind, verb) for r in rules for kind in r["resources"] for verb in r["verbs"]}
    assert granted == {("pods", "list"), ("pods", "watch"), ("nodes", "get")}
    for job in (CHECK, APPLY):
        assert pod_spec(objects, *job)["automountServiceAccountToken"] is False


@pytest.mark.parametrize("pod", [AGENT, CHECK, APPLY])
def test_no_container_is_privileged_or_has_a_capability(objects, pod):
    (container,) = pod_spec(objects, *pod)["containers"]
    context = container["securityContext"]
    assert "privileged" not in context
    assert context["capabilities"] == {"drop": ["ALL"]}
    assert context["readOnlyRootFilesystem"]


def test_the_agent_takes_the_flags_that_it_is_given(objects):
    (container,) = pod_spec(objects, *AGENT)["containers"]
    text = " ".join(container["args"])
    assert {"name": "RACKBANK_FLAGS", "value": text} in container["env"]
    flags = text.replace("$(NODE_NAME)", "n1").replace("$(HOST_IP)", "fd00::1").split()
    params = agent.make_context("agent", flags).params
    assert (params["kubernetes_node"], params["http"]) == ("n1", "0.0.0.0:7480")


def test_only_the_job_can_sign_and_agents_accept_what_it_signs(objects, tmp_path):
    assert "rackbank-operator" not in json.dumps(objects[AGENT])
    node, job = folder_of(objects, AGENT, tmp_path), folder_of(objects, APPLY, tmp_path)
    with pytest.raises(Failure, match="helm upgrade"):
        node.sign("mode", 2, 'mode = "banking"')
    documents = node.load_documents()
    assert documents.modes.default == "observe"
    assert documents.add(job.sign("mode", 2, 'mode = "banking"'))
    assert documents.modes.default == "banking"
    assert node.cluster_key() == job.cluster_key()


def test_in_a_pod_the_way_out_of_observe_is_helm(objects, tmp_path):
    assert "helm upgrade" in observe_mode_hint(folder_of(objects, AGENT, tmp_path).path)
    (tmp_path / "cluster.toml").write_text("period = 1")
    assert "rackbank mode banking" in observe_mode_hint(tmp_path)


def test_no_document_but_the_folders_own_goes_without_a_signature(objects, tmp_path):
    documents = folder_of(objects, AGENT, tmp_path).load_documents()
    unsigned = documents.in_force["mode"]
    with pytest.raises(BadSignature):
        documents.add(replace(new_document("mode", 2, 'mode = "banking"'), signature="0" * 128))
    assert not documents.add(replace(unsigned, text='mode = "banking"'))
    assert documents.modes.default == "observe"


def test_a_new_policy_or_mode_restarts_no_agent_but_a_new_period_does(objects):
    assert render(policy="[classes.a]\nshare = 1\n", mode="banking")[AGENT] == objects[AGENT]
    assert render("--set=period=1.5")[AGENT] != objects[AGENT]


def test_the_values_reach_every_pod_as_they_were_written(tmp_path):
    policy = '# "é" {{ .x }} $(HOME) \\ <&>\r\n[classes.a]\n\tshare = 1'
    objects = render(policy=policy, mode="static", nodeModes={"banking": "n[1-2]"})
    for pod in (AGENT, CHECK, APPLY):
        chart = mount_chart_volume(objects, *pod, tmp_path / pod[1])
        assert (chart / "policy.toml").read_bytes() == policy.encode()
        _, modes = read_values(chart)
        assert (modes.of("n2"), modes.of("n3")) == ("banking", "static")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"policy": "[classes.a]\nshaer = 1\n"}, 'did you mean "share"'),
        ({"policy": "[classes.a]\nshare = 1\n[jobs]\nenabled = true\n"}, "runs no jobs"),
        ({"policy": '[classes.a]\nmatch.namespaces = ["a"]\nnode_memory_max = "1G"'}, "bind pods"),
        ({"nodeModes": {"banking": "n[1-"}}, r"n\[1-"),
    ],
)
def test_the_check_before_an_upgrade_names_what_is_wrong(values, cause, tmp_path):
    objects = render(**values)
    assert "pre-upgrade" in objects[CHECK]["metadata"]["annotations"]["helm.sh/hook"]
    with pytest.raises(BadInput, match=cause):
        read_values(mount_chart_volume(objects, *CHECK, tmp_path))


@pytest.mark.parametrize(
    "values", [{"mode": "bank"}, {"polcy": "x"}, {"policy": {"classes": {}}}, {"period": 0}]
)
def test_helm_refuses_values_of_the_wrong_form(values):
    done = helm_template(**values)
    assert done.returncode
    assert next(iter(values)) in done.stderr


def test_with_its_users_own_keys_it_renders_the_same_every_time():
    first = render(createKeys=False)
    assert first == render(createKeys=False)
    assert "Secret" not in {kind for kind, _ in first}


@pytest.mark.needs("openssl")
def test_keys_made_as_the_guide_says_will_do(objects, tmp_path):
    chart = mount_chart_volume(objects, *APPLY, tmp_path)
    guide = (CHART.parents[2] / "docs/kubernetes.md").read_text().splitlines()
    script = "\n".join(line for line in guide if line.startswith("openssl "))
    before = (chart / "operator.pem").read_text()
    subprocess.run(["sh", "-ec", script], cwd=chart, check=True)
    assert (chart / "operator.pem").read_text() != before
    folder = write_cluster_folder(chart, tmp_path / "cluster")
    assert folder.load_documents().add(folder.sign("mode", 2, 'mode = "static"'))


def test_the_longest_release_name_gives_legal_names():
    objects = render("--kube-version=1.27.0", release="r" * 53, podMonitor={"enabled": True})
    assert all(len(name) <= 63 for _, name in objects)
    assert "appArmorProfile" not in json.dumps(list(objects.values()))
