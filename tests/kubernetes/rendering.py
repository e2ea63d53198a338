"""Renders the Helm chart, and fills a folder as the kubelet would fill one of its volumes."""

import base64
import json
import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "deploy/helm/rackbank"


def helm_template(*flags, release="rackbank", **values):
    command = ["helm", "template", release, CHART, "--namespace=ops", "--values=-", *flags]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(*flags, **values):
    """The chart's objects, by kind and name."""
    done = helm_template(*flags, **values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_spec(objects, kind, name):
    return objects[kind, name]["spec"]["template"]["spec"]


def mount_chart_volume(objects, kind, name, folder):
    folder.mkdir(exist_ok=True)
    (volume,) = (v for v in pod_spec(objects, kind, name)["volumes"] if v["name"] == "chart")
    for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
        if secret := source.get("secret"):
            data = objects["Secret", secret["name"]]["data"]
            keys = [item["key"] for item in secret["items"]] if "items" in secret else data
            files = {key: base64.b64decode(data[key]).decode() for key in keys}
        else:
            files = objects["ConfigMap", source["configMap"]["name"]]["data"]
        for key, text in files.items():
            (folder / key).write_text(text)
            (folder / key).chmod(0o600)
    return folder
