"""A plugin's C++ is built once, again when it changes, and never half."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from isotrain import CannotBuild, native_library
from isotrain.support import native

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)  # as in a new process
    (tmp_path / "code" / "__pycache__").mkdir(parents=True)
    (tmp_path / "code" / "base.h").write_text("constexpr int BASE = 40;")
    path = tmp_path / "code" / "answer.cpp"
    path.write_text('#include "base.h"\nextern "C" int answer() { return BASE + EXTRA; }')
    return path


def answer(source, extra=2):
    return native_library("demo", source, [f"-DEXTRA={extra}"]).answer()


def test_it_is_built_anew_only_when_a_flag_or_a_header_changes(source, monkeypatch):
    assert (answer(source), answer(source, extra=3)) == (42, 43)
    source.with_name("base.h").write_text("constexpr int BASE = 10;")
    assert answer(source) == 12
    monkeypatch.setenv("CXX", "no-such-c++")
    assert answer(source) == 12
    with pytest.raises(CannotBuild, match=r"no C\+\+ compiler was found"):
        answer(source, extra=4)


def test_racing_builds_repair_a_damaged_cache_and_leave_one_file(source, tmp_path):
    path = tmp_path / "cache" / "demo" / f"kernels-{native._digest(source, ('-DEXTRA=2',))}.so"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [source] * 4)) == [42] * 4
    assert list(path.parent.iterdir()) == [path]


def test_a_cache_that_cannot_be_written_is_done_without(source, tmp_path):
    (tmp_path / "cache").touch()
    assert answer(source) == 42


def test_a_failed_build_quotes_the_compiler_and_leaves_nothing(source, tmp_path):
    source.write_text("#error not today")
    with pytest.raises(CannotBuild, match=r"could not build.*not today"):
        answer(source)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
