import pytest

from rackbank.common.errors import BadInput
from rackbank.common.text import decode_text

TEXTS = [
    '[classes.a]\nusers = ["für"]\n[classes.b]\n# São €\nshare=3\n',
    "SwitchName=s1 Nodes=n[1-4] # résumé’s\n",
    "host,rack\nn1,Größe\nn2,±3 µs\n",
    "Müller /r1\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("text", TEXTS)
def test_short_files_read_the_same_in_every_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


def test_a_binary_file_is_refused():
    with pytest.raises(BadInput, match="file: not a text file"):
        decode_text(b"\x7fELF\x02\x01\x01" + bytes(9) + bytes(range(256)), "file")
