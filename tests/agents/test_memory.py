"""The agent returns freed memory to the kernel."""

import platform

import psutil
import pytest
import trio

from rackbank.agents.daemon.startup import TRIM_S, trim_heap_periodically


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be told to trim")
async def test_pages_freed_between_those_in_use_are_given_back(nursery, autojump_clock):
    nursery.start_soon(trim_heap_periodically)
    await trio.sleep(TRIM_S / 2)
    buffers = [b"x" * 60_000 for _ in range(2000)]
    del buffers[::2]
    before = psutil.Process().memory_info().rss
    await trio.sleep(TRIM_S)
    assert before - psutil.Process().memory_info().rss > 30_000_000
