"""The README and the manual: their links, their policies, and the commands that they name."""

import re
from pathlib import Path

import click
import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.clients import cli
from rackbank.policy.file import parse_policy

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(CHECKOUT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_examples_name_real_commands_and_flags(page):
    script = "\n".join(blocks(page, "sh"))
    for line in re.findall(r"(?:^|[;&|(] ?)rackbank ([a-z][^\n#;&|)]*)", script, re.M):
        command, words = cli.rackbank, line.split(" -- ")[0].split()
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        flags = {flag for each in command.params for flag in each.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_the_manual_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", prose(CHECKOUT / "docs/README.md")))
    assert listed == {page.name for page in CHECKOUT.glob("docs/*.md")} - {"README.md"}


def test_the_readme_shows_the_policy_that_a_dev_cluster_starts_with():
    shown = blocks(CHECKOUT / "README.md", "toml")[0]
    assert parse_policy(shown, "README.md") == parse_policy(EXAMPLE_POLICY, "the example")
