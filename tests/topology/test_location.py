"""Parsing locations, member names and addresses."""

import pytest

from rackbank.common.errors import BadInput
from rackbank.topology import location
from rackbank.topology.address import join_address, parse_address, split_address


@pytest.mark.parametrize("text", ["/dc1/r7", "dc1/r7", "/dc1/r7/", " //dc1 / r7 "])
def test_locations_have_one_normal_form(text):
    assert location.parse_location(text) == "/dc1/r7"


@pytest.mark.parametrize("text", ["", "/a/../b", "/a\nb/c", "/a" * 17, "/" + "é" * 128, "/\udcff"])
def test_bad_locations_are_refused(text):
    with pytest.raises(BadInput, match="location"):
        location.parse_location(text)


def test_domains_are_whole_prefixes():
    assert location.domains("/dc1/r7") == ("/", "/dc1", "/dc1/r7")
    assert location.domains("/") == ("/",)
    assert location.common_depth("/dc1/r7", "/dc1/r70") == 1
    assert location.common_depth("/a/r1", "/b/r1") == 0


@pytest.mark.parametrize("name", ["", "../x", "a b", "-a", "a\n", "x" * 129])
def test_bad_member_names_are_refused(name):
    with pytest.raises(BadInput, match="not a member name"):
        location.parse_member_name(name)


def test_names_sort_as_people_count():
    assert sorted(["n10", "n9", "m"], key=location.natural_sort_key) == ["m", "n9", "n10"]


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("head1", ("head1", 7440)),
        ("10.0.0.1:80", ("10.0.0.1", 80)),
        ("fd00::1", ("fd00::1", 7440)),
        ("[fd00::1]", ("fd00::1", 7440)),
        ("[::1]:80", ("::1", 80)),
    ],
)
def test_addresses(text, parsed):
    assert parse_address(text, 7440) == parsed == split_address(join_address(*parsed))


@pytest.mark.parametrize(
    "text",
    ["", ":80", "a:0", "a:65536", "a:b", "[x]:1", "http://a", 'a"b', "999.1.1.1", "fe80::1%a"],
)
def test_bad_addresses_are_refused(text):
    with pytest.raises(BadInput, match="not an address"):
        parse_address(text, 7440)
