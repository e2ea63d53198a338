"""Inputs of a file that is registered in parts, checked by homes whose disks are in memory."""

from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rackbank.agents.storage import splits
from rackbank.clients.work.splitting import registered_inputs
from rackbank.common.rpc import ErrorReply
from rackbank.scheduling.staging import messages
from rackbank.scheduling.staging.checks import InputChecker
from rackbank.scheduling.staging.io_requests import IoFailure, SourceStat, StatSource
from rackbank.topology.blocks import REPLICATED, Block
from rackbank.topology.inventory import Inventory, LocalBlock

CREDENTIALS = SimpleNamespace(user=SimpleNamespace(uid=0))


class Homes:
    """`cuts` gives the node of each part, by the part's offset."""

    def __init__(self, data, cuts, block_size):
        self.disk, self.down, held = {}, set(), {name: [] for name in "abc"}
        for start, end in pairwise([*sorted(cuts), len(data)]):
            self.disk[path := f"/disk/{start}"] = data[start:end]
            for at in range(start, end, block_size):
                length = min(block_size, end - at)
                held[cuts[start]].append(LocalBlock("/f", at, length, REPLICATED, 0, path, start))
        policy = SimpleNamespace(jobs=SimpleNamespace(archive_timeout=30))
        self.checkers = {
            name: InputChecker(
                SimpleNamespace(now=0),
                SimpleNamespace(name=name, root="", policy=policy, inventory=Inventory((*own,))),
            )
            for name, own in held.items()
        }
        blocks = [Block("/f", b.offset, b.length, REPLICATED, (n,)) for n in held for b in held[n]]
        self.inputs = registered_inputs(blocks, exact=False)

    def read(self, path, start, length):
        return [self.disk[path][start : start + length]]

    def check(self, node, file):
        return self._run(self.checkers[node].check(CREDENTIALS, file, "0" * 24, ""))

    def _run(self, coroutine, answer=None):
        try:
            while True:
                step = coroutine.send(answer)
                answer = self._stat(step) if isinstance(step, StatSource) else self._call(step)
        except StopIteration as end:
            return end.value

    def _stat(self, step):
        path, length = step.source, len(self.disk[step.source])
        lines = step.block and sum(step.block) <= length
        lines = lines and splits.lines_of_block(self, path, *step.block, length)
        scan = step.part and splits.scan(self, path, step.part[0], min(sum(step.part), length))
        return SourceStat(length, "", repr(self.disk[path]), lines or None, scan)

    def _call(self, step):
        if isinstance(request := step.request, messages.FindFileSource):
            return messages.FileSources({n: n for n in request.homes if n not in self.down})
        found = self._run(self.checkers[step.address].check_at_home(CREDENTIALS, request.input))
        if isinstance(found, IoFailure):
            return ErrorReply(found.text)
        return messages.AccessGranted(found.length, found.fingerprint, found.shift, found.scan)


@given(
    st.text("aaa\n", min_size=2, max_size=30) | st.text("a\n\0", min_size=2, max_size=9),
    st.dictionaries(st.integers(0, 20), st.sampled_from("abc"), min_size=1),
    st.integers(1, 9),
)
def test_a_file_in_parts_is_cut_where_it_would_be_on_one_disk(text, cuts, block_size):
    data = text.encode()
    homes = Homes(data, {0: "b"} | {at: n for at, n in cuts.items() if at < len(data)}, block_size)
    whole = SimpleNamespace(read=lambda _, start, length: [data[start : start + length]])
    for file in homes.inputs:
        offset, checked = file.offset or 0, homes.check("a", file)
        start, length = splits.lines_of_block(whole, "/f", offset, file.length, len(data))
        assert (offset + checked.shift, checked.length) == (start, length)
        if checked.parts is not None:
            spans = [(each.input.offset, each.input.length) for each in checked.parts]
            assert b"".join(data[at : at + n] for at, n in spans) == data[start : start + length]


def test_parts_that_end_at_line_ends_are_read_in_place():
    homes = Homes(b"10\n20\n30\n", {0: "a", 3: "b", 6: "c"}, 9)
    assert all(homes.check(each.homes[0], each).is_in_place for each in homes.inputs)


def test_a_task_notices_a_change_to_the_part_that_ends_its_line_and_waits_for_its_home():
    homes = Homes(b"10\n20\n30\n", {0: "a", 4: "b"}, 9)
    before = homes.check("a", first := homes.inputs[0])
    assert homes.check("c", first).fingerprint == before.fingerprint
    homes.disk["/disk/4"] = b"1\n30\n"
    assert homes.check("a", first).fingerprint != before.fingerprint
    homes.down.add("b")
    assert homes.check("a", first) == IoFailure("b, which has a part of it, doesn't answer")
