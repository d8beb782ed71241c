import os
import pickle
import random

import psutil
import pytest

from graphwright import InvalidInputError
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Buffer

LARGE = random.Random(0).randbytes(3 * buffers.LARGE_BYTES + 5)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(LARGE)
    return tmp_path / "weights"


def test_slices_of_a_join_are_those_of_its_bytes(path):
    joined = Buffer([b"ab", buffers.open_file(path)[5:9], b"", buffers.spool([b"cd", b"ef"])])
    expected = b"ab" + LARGE[5:9] + b"cdef"
    for start in range(-11, 12):
        for stop in range(-11, 12):
            part = joined[start:stop]
            assert bytes(part) == buffers.view(part) == expected[start:stop]
            assert len(part) == len(expected[start:stop])
    assert bytes(pickle.loads(pickle.dumps(joined))) == expected


def test_a_large_join_comes_whole_and_in_full_chunks(path):
    joined = Buffer([b"ab", buffers.open_file(path), b"c", buffers.spool([LARGE])[9:]])
    expected = b"ab" + LARGE + b"c" + LARGE[9:]
    assert buffers.safe_view(joined) == expected
    *full, last = buffers.chunks(joined, 1_000_000)
    assert ({len(chunk) for chunk in full}, b"".join([*full, last])) == ({1_000_000}, expected)


def test_a_spool_takes_only_what_is_large_and_has_one_descriptor(path):
    with buffers.Spool() as spool:
        small = spool.add([b"a", b"b"])
        large = spool.add([b"a", LARGE]), spool.share(LARGE), spool.detach(buffers.open_file(path))
    path.write_bytes(b"")
    assert (small, [bytes(content) for content in large]) == (b"ab", [b"a" + LARGE, LARGE, LARGE])
    assert len({span.file for content in large for span in buffers.spans(content)}) == 1


@pytest.mark.parametrize("block_bytes", [1_000_000, len(LARGE) + 2, 32 << 20])
def test_private_pages_hold_any_pieces_and_can_still_be_shared(block_bytes):
    content, expected = buffers.in_private_pages([b"a", LARGE, b"b"], block_bytes), b"a%sb" % LARGE
    assert bytes(content) == buffers.safe_view(content) == expected
    assert list(buffers.chunks(content[999_998:1_000_001])) == [expected[999_998:1_000_001]]
    assert buffers.safe_view(content).readonly
    with buffers.Spool() as spool:
        shared = spool.share(content)
    assert sum(span.size for span in buffers.spans(shared)) == len(expected)
    assert bytes(shared) == expected


def test_a_small_file_is_plain_bytes(path):
    path.write_bytes(b"small")
    assert buffers.open_file(path) == b"small"


def test_no_descriptor_can_write(path):
    for content in buffers.open_file(path), buffers.spool([LARGE]):
        [span] = buffers.spans(content)
        with pytest.raises(OSError):
            os.pwrite(span.file.descriptor, b"x", 0)
        with pytest.raises(OSError):
            os.ftruncate(span.file.descriptor, 0)


def test_a_descriptor_lasts_as_long_as_its_last_slice(path):
    part = buffers.open_file(path)[7:]
    path.unlink()
    assert b"".join(buffers.chunks(part)) == LARGE[7:]
    descriptor = buffers.spans(part)[0].file.descriptor
    del part
    with pytest.raises(OSError):
        os.fstat(descriptor)


@pytest.mark.parametrize(
    "use", [bytes, buffers.view, buffers.safe_view, lambda c: buffers.check_unchanged([c])]
)
def test_a_file_that_is_cut_short_is_named(path, use):
    content = buffers.open_file(path)
    os.truncate(path, 10)
    with pytest.raises(InvalidInputError, match="weights: it changed while it was in use"):
        use(content)


def test_dropped_pages_leave_the_process_and_come_back():
    content = buffers.spool([LARGE] * 16)[3:]
    mapped = buffers.view(content)
    first = mapped[::4096].tobytes()
    resident = psutil.Process().memory_info().rss
    buffers.drop_pages(content)
    assert psutil.Process().memory_info().rss < resident - len(content) // 2
    assert mapped[::4096] == first
