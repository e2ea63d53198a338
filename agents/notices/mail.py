"""Makes a notice into a message for sendmail. Its headers hold nothing that a user wrote."""

import os
import re
import shutil
import textwrap

from rackbank.agents.processes.procfs import plain_text
from rackbank.common.errors import Failure, quoted
from rackbank.hierarchy.notices.messages import Notice
from rackbank.policy.owners import USER

_PLAIN_ADDRESS = re.compile(r"\w[\w.+=$-]*(@\w[\w.-]*)?", re.ASCII)
_QUOTABLE = re.compile(r"[\w .+=$'@\\-]{1,255}", re.ASCII)
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")
"""Such a character may stand wherever a letter may. See RFC 6532, 3.2."""
_SUBJECTS = {
    (False, "began"): "Your work is being slowed down",
    (False, "ended"): "Your work is no longer being slowed down",
    (True, "began"): "A process was killed for using too much memory",
    (True, "ended"): "More processes were killed for using too much memory",
}


def find_sendmail() -> str | None:
    return shutil.which("sendmail", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/usr/lib")


def address_of(template: str, notice: Notice) -> str:
    """The address for a notice. Raises `Failure` if the user's name can't safely be part of one."""
    if USER not in template:
        return template
    if not notice.user:
        raise Failure(f"uid {notice.uid} has no name to make an address of")
    name = _BEYOND_ASCII.sub("x", plain_text(notice.user))
    if _PLAIN_ADDRESS.fullmatch(template.replace(USER, name)):
        return template.replace(USER, notice.user)
    local, at, domain = template.partition("@")
    if USER in domain or not _QUOTABLE.fullmatch(name):
        raise Failure(f"the name {quoted(notice.user)} can't be part of an address")
    escaped = local.replace(USER, notice.user).replace("\\", "\\\\")  # See RFC 5322, 3.2.4.
    return f'"{escaped}"{at}{domain}'


def mail_for(address: str, notice: Notice) -> bytes:
    subject = _SUBJECTS[notice.reason == "memory", "ended" if notice.state == "ended" else "began"]
    headers = [
        f"To: {address}",
        f"Subject: [rackbank] {subject}",
        "Auto-Submitted: auto-generated",
        "MIME-Version: 1.0",
        "Content-Type: text/plain; charset=utf-8",
        "Content-Transfer-Encoding: 8bit",
    ]
    body = textwrap.wrap(plain_text(notice.text), 72, break_on_hyphens=False)
    return "\n".join([*headers, "", *body, ""]).encode()
