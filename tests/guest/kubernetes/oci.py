"""Packs folders as a container image that `ctr images import` reads, with no container engine.

python -m tests.guest.kubernetes.oci FILE NAME CONFIG_JSON FOLDER...
"""

import hashlib
import io
import json
import sys
import tarfile

MEDIA = "application/vnd.oci.image"


def write_image(file, name, config, folders):
    def add(path, content):
        member = tarfile.TarInfo(path)
        member.size = len(content)
        image.addfile(member, io.BytesIO(content))

    def add_blob(kind, content):
        digest = hashlib.sha256(content).hexdigest()
        add(f"blobs/sha256/{digest}", content)
        return {"mediaType": f"{MEDIA}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    with tarfile.open(file, "w") as image:
        layers = [add_blob("layer.v1.tar", _as_tar(folder)) for folder in folders]
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        described = _as_json(architecture="amd64", os="linux", config=config, rootfs=rootfs)
        listed = _as_json(
            schemaVersion=2, config=add_blob("config.v1+json", described), layers=layers
        )
        manifest = add_blob("manifest.v1+json", listed)
        manifest["annotations"] = {"io.containerd.image.name": name}
        add("index.json", _as_json(schemaVersion=2, manifests=[manifest]))
        add("oci-layout", _as_json(imageLayoutVersion="1.0.0"))


def _as_json(**fields):
    return json.dumps(fields).encode()


def _as_tar(folder):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as layer:
        layer.add(folder, ".")
    return content.getvalue()


if __name__ == "__main__":
    write_image(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), sys.argv[4:])
