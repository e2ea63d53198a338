"""What a VM's later instances must have in common with its first: the image and the CPU."""

import os
import shutil

import pytest

from rackbank.agents.vms.inside import disks, launcher
from rackbank.agents.vms.monitor import missing_features
from rackbank.clients import Failure, VirtualMachines
from rackbank.common.errors import OperationError
from tests.vms.guests import counts_on, monitors_of

MIB = 1 << 20


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / "image").write_bytes(b"boot")
    os.truncate(path, 5 * MIB)
    os.utime(path, (1, 1))
    return path


def check(path, earlier):
    return disks.check_unchanged(str(path), disks.inspect_base(str(path)), earlier)


def change_the_middle(path):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", 2 * MIB + 7)


@pytest.mark.parametrize("is_backing_file", [False, True])
def test_a_change_anywhere_is_noticed(image, tmp_path, is_backing_file):
    top = tmp_path / "top" if is_backing_file else image
    if is_backing_file:
        disks.create_overlay(top, image.name, disks.inspect_base(str(image)))
    traits = check(top, {})
    change_the_middle(image)
    with pytest.raises(OperationError, match="no longer the image"):
        check(top, traits)


def test_a_copy_without_holes_is_the_same_image(image, tmp_path):
    (copy := tmp_path / "copy").write_bytes(image.read_bytes())
    traits = check(image, {})
    assert check(copy, traits)["base_content"] == traits["base_content"]


def test_an_untouched_image_is_not_read_again(image, monkeypatch):
    traits = check(image, {})
    monkeypatch.delattr(disks, "_checksum")
    assert check(image, traits) == traits


def test_a_record_with_only_a_fingerprint_gains_a_checksum(image):
    traits = check(image, {})
    assert check(image, {"base": traits["base"]}) == traits


def test_an_image_too_large_to_read_is_known_by_its_time(image, tmp_path, monkeypatch):
    monkeypatch.setattr(disks, "CHECKSUM_TIMEOUT_S", -1)
    traits = check(shutil.copy2(image, tmp_path / "copy"), check(image, {}))
    change_the_middle(image)
    with pytest.raises(OperationError, match="cp -p"):
        check(image, traits)


def test_a_target_may_have_more_cpu_features_but_not_fewer():
    source = "1.0.ECX=f 7.0.EBX=30"
    assert missing_features(source, "1.0.ECX=ff 7.0.EBX=30 d.1.EAX=1") == ""
    assert missing_features(source, "1.0.ECX=b") == "1.0.ECX=4 7.0.EBX=30"
    assert missing_features("", source) == ""


@pytest.mark.slow
@pytest.mark.needs("qemu-system-x86_64")
def test_a_vm_stays_away_from_a_node_that_lacks_a_cpu_feature(up, disk, tmp_path, monkeypatch):
    (shim := tmp_path / "bin" / launcher.QEMU).parent.mkdir()
    lesser = '[ "$RACKBANK_NODE" = r1n2 ] && set -- "$@" -cpu max,popcnt=off'
    shim.write_text(f'#!/bin/sh\n{lesser}\nexec {launcher.find_qemu()} "$@"\n')
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(shim.parent), prepend=os.pathsep)
    up("--racks=1", "--nodes=2")
    (vm,) = (vms := VirtualMachines()).create("a", "web", disk, memory="32M", node="r1n1")
    with pytest.raises(Failure, match=r"stays on r1n1.*lacks CPU features.*1\.0\.ECX=800000"):
        vms.migrate("a", "r1n2")
    counts_on("a")
    assert monitors_of(vms.folder) == [vm["pid"]]
