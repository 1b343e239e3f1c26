"""Caches that are saved, restored and spilled, and keys that are streamed from a file."""

import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

import onchip

FORMATS = ["f32", "f16", "bf16", "fp8", "fp8-e5m2", "int16", "int8", "int4"]
CODECS = ["none", "lz4", "snappy", "zstd"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def causal(q, k, v, window=None):
    """In f64, for one KV head."""
    q, k, v = (x[0].astype(np.float64) for x in (q, k, v))
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = (behind >= 0) & (behind <= (len(k) if window is None else window))
    scores = np.where(seen, np.einsum("ihd,jd->hij", q, k[:, 0]) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hij,jd->ihd", weights / weights.sum(-1, keepdims=True), v[:, 0])[None]


@pytest.fixture(params=["cpu", "cuda", "wgpu"])
def platform(request):
    if request.param == "cuda":
        return request.getfixturevalue("any_gpu")
    if not any(x.id.startswith(request.param) and not x.problem for x in onchip.devices()):
        pytest.skip("wgpu: there is no adapter, or this build has no wgpu")
    return request.param


def forked(kv_format, device):
    cache = onchip.KvCache(kv_format, 2, 64, pages=8, layers=2, device=device)
    stem = cache.add_sequence()
    cache.append(stem, *([normal(1, 37, 2, 64, seed=n + side) for n in (0, 2)] for side in (0, 1)))
    branch = cache.fork(stem)
    cache.append(branch, *[[normal(1, 20, 2, 64)] * 2] * 2)
    return cache, [stem, branch]


@pytest.mark.parametrize("kv_format", FORMATS)
def test_a_cache_moves_between_devices_bit_for_bit(platform, kv_format, tmp_path):
    cache, batch = forked(kv_format, platform)
    codec = CODECS[FORMATS.index(kv_format) % 4]
    report = cache.save(batch, tmp_path / "first", codec=codec, metadata=b"mine")
    saved = onchip.SavedKv(tmp_path / "first")
    assert (saved.format, saved.lengths, saved.metadata) == (kv_format, [37, 57], b"mine")
    assert (saved.pages(), report.file_bytes) == (5, (tmp_path / "first").stat().st_size)

    for device, page_size in (("cpu", 4), (platform, 16)):
        pages = saved.pages(page_size)
        copy = onchip.KvCache(
            kv_format, 2, 64, pages=pages, layers=2, page_size=page_size, device=device
        )
        restored = copy.restore(saved)
        copy.save(restored, tmp_path / "again", codec=codec, metadata=b"mine")
        assert (tmp_path / "again").read_bytes() == (tmp_path / "first").read_bytes()
    q = normal(2, 1, 4, 64)
    found, expected = copy.attention(restored, q, layer=1), cache.attention(batch, q, layer=1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_file_is_as_the_manual_describes_it(tmp_path):
    k, v = normal(1, 5, 2, 3).astype(np.float16), normal(1, 5, 2, 4).astype(np.float16)
    cache = onchip.KvCache("f16", 2, 3, value_dim=4, pages=1)
    cache.append(sequence := cache.add_sequence(), k, v)
    cache.save(sequence, tmp_path / "file", codec="none", metadata=b"abc")
    data = (tmp_path / "file").read_bytes()
    header = b"\x89ONCKV\r\n", 1, 1, 1, 2, 3, 4, 8192, 1, 3, len(data)
    assert struct.unpack_from("<8s9IQ", data) == header
    assert struct.unpack_from("<4I3s", data, 60) == (0, 0, 0, 5, b"abc")
    planes = [x.astype("<f2").tobytes()[byte::2] for x in (k, v) for byte in (0, 1)]
    chunk = b"".join(struct.pack("<BI", 0, len(plane)) + plane for plane in planes)
    assert data[87:-8] == struct.pack("<I", len(chunk)) + chunk


def test_faults_are_pythons_own_errors(tmp_path):
    cache, batch = forked("f16", "cpu")
    cache.save(batch, path := tmp_path / "file")
    with pytest.raises(MemoryError, match="needs 5"):
        cache.restore(path)
    assert [cache.length(x) for x in cache.restore(onchip.SavedKv(path, tokens=9))] == [9, 9]
    with pytest.raises(ValueError, match="unknown codec"):
        cache.save(batch, path, codec="gzip")
    with pytest.raises(TypeError, match="give bytes"):
        cache.save(batch, path, metadata="text")
    with pytest.raises(FileNotFoundError, match="absent"):
        cache.restore(tmp_path / "absent")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        cache.restore(path)


CHILD = """
import resource, signal, sys, numpy, onchip
x = numpy.random.default_rng(0).standard_normal((1, 4096, 2, 64), numpy.float32)
cache = onchip.KvCache("f32", 2, 64, pages=256)
cache.append(sequence := cache.add_sequence(), x, x)
def limit(size): resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
"""


def child(code, path):
    command = [sys.executable, "-c", CHILD + code, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@posix
def test_a_full_disk_or_a_kill_during_a_save_leaves_the_earlier_file_whole(tmp_path):
    cache, batch = forked("f16", "cpu")
    cache.save(batch, path := tmp_path / "file")
    earlier = path.read_bytes()
    _, errors = child("limit(1 << 20); cache.save(sequence, sys.argv[1])", path).communicate()
    assert "OSError: cannot write" in errors
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (earlier, [path])

    # The signal of the limit holds the child in the middle of its save, until it is killed.
    hold = "import ctypes; c = ctypes.CDLL(None); c.signal(signal.SIGXFSZ, c.pause); "
    with child(hold + "limit(1 << 20); cache.save(sequence, sys.argv[1])", path) as saving:
        while saving.poll() is None and all(x.stat().st_size < 1 << 20 for x in tmp_path.iterdir()):
            time.sleep(0.01)
        saving.kill()
    assert (saving.returncode, path.read_bytes()) == (-signal.SIGKILL, earlier)
    assert len(list(tmp_path.iterdir())) == 2
    cache.save(batch, path)
    assert list(tmp_path.iterdir()) == [path]


@posix
def test_a_full_disk_leaves_a_spilling_cache_as_it_was(tmp_path):
    code = """
cache = onchip.SpillingKvCache("f32", 2, 64, memory_budget=200_000, folder=sys.argv[1])
cache.append(x[:, :100], x[:, :100])
before, spilled = cache.attention(x[:, :3]), cache.spilled_bytes
limit(1 << 20)
try: cache.append(x, x)
except OSError as error: print(error)
assert cache.spilled_bytes < spilled + 200_000
print(cache.length, numpy.allclose(cache.attention(x[:, :3]), before, atol=1e-6))
"""
    printed, errors = child(code, tmp_path).communicate()
    assert printed.startswith("cannot spill"), errors
    assert printed.endswith("\n100 True\n")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_forked_processes_do_not_disturb_each_others_files(tmp_path):
    code = """
import os
os.chdir(sys.argv[1])
x.tofile("raw"), cache.save(sequence, "saved")
raw, saved = onchip.RawKvFile("raw", "f32", k=(0, x.shape), v=(0, x.shape)), onchip.SavedKv("saved")
spilling = onchip.SpillingKvCache("f32", 2, 64, memory_budget=200_000)
spilling.append(x, x)
q = x[:, -1:]
def check(found): numpy.testing.assert_allclose(found, onchip.attention(q, x, x), atol=1e-5)
is_parent = os.fork()
for _ in range(20):
    cache.free(sequence)
    (sequence,) = cache.restore(saved)
    check(cache.attention(sequence, q)), check(raw.attention(q))
if is_parent:
    print(os.wait()[1])
    check(spilling.attention(q))
    print("whole")
else:
    try: spilling.truncate(10)
    except onchip.UnsupportedError: print("refused")
"""
    printed, errors = child(code, tmp_path).communicate()
    assert printed.split() == ["refused", "0", "whole"], errors


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_a_cache_that_spills_is_exact(platform, dtype, tolerance, tmp_path):
    q, k, v = (normal(1, 700, heads, 64, seed=n).astype(dtype) for n, heads in enumerate((3, 1, 1)))
    options = {"memory_budget": 150_000, "folder": tmp_path, "device": platform}
    cache = onchip.SpillingKvCache(dtype, 1, 64, **options)
    for start, end, window in ((0, 500, None), (500, 501, None), (501, 700, 90)):
        cache.append(k[:, start:end], v[:, start:end])
        found = cache.attention(q[:, start:end], window=(window, 0))
        assert found.dtype == dtype
        expected = causal(q[:, start:end], k[:, :end], v[:, :end], window)
        np.testing.assert_allclose(found, expected, atol=tolerance)
    assert cache.spilled_tokens > 500
    assert cache.nbytes <= 150_000

    cache.truncate(333)
    cache.save(tmp_path / "file", codec="zstd")
    copy = onchip.SpillingKvCache(dtype, 1, 64, **options)
    copy.restore(tmp_path / "file")
    expected = causal(q[:, :2], k[:, :333], v[:, :333])
    np.testing.assert_allclose(copy.attention(q[:, :2]), expected, atol=tolerance)


@pytest.mark.parametrize("kv_format", ["bf16", "int8", "int4"])
def test_spilling_follows_pytorchs_stream(torch_gpu, kv_format, tmp_path):
    torch = pytest.importorskip("torch")
    rope, caches = onchip.Rope(64), {"kv_heads": 2, "head_dim": 64, "device": torch_gpu}
    paged = onchip.KvCache(kv_format, pages=64, **caches)
    spilling = onchip.SpillingKvCache(kv_format, memory_budget=100_000, **caches)
    with torch.cuda.stream(torch.cuda.Stream()):
        q, k, v = torch.randn(3, 1, 900, 2, 64, device=torch_gpu).bfloat16()
        paged.append(sequence := paged.add_sequence(), k, v, rope=rope)
        spilling.append(k, v, rope=rope)
        paged.save(sequence, tmp_path / "paged")
        expected = paged.attention(sequence, q[:, -5:].float(), causal=True, rope=rope)
        for _ in range(2):
            found = spilling.attention(q[:, -5:], rope=rope)
            torch.testing.assert_close(found.float(), expected, atol=2e-3, rtol=1e-2)
            spilling.restore(tmp_path / "paged")


def test_keys_and_values_are_streamed_from_a_file_within_a_budget(tmp_path):
    q, k, v = normal(1, 4, 2, 64), normal(1, 3000, 1, 64), normal(1, 3000, 1, 32)
    (tmp_path / "file").write_bytes(b"odd" + k.tobytes() + v.tobytes())
    file = onchip.RawKvFile(tmp_path / "file", k.dtype, k=(3, k.shape), v=(3 + k.nbytes, v.shape))
    with onchip.device_options(memory_budget=200_000):
        np.testing.assert_allclose(file.attention(q, causal=True), causal(q, k, v), atol=1e-5)
    assert onchip.last_report().memory.strategy == "streamed"
    assert onchip.last_report().scratch_bytes <= 200_000
    with pytest.raises(ValueError, match="does not fit"):
        onchip.RawKvFile(tmp_path / "file", "f32", k=(3, k.shape), v=(4 + k.nbytes, v.shape))
    with pytest.raises(FileNotFoundError):
        onchip.RawKvFile(tmp_path / "absent", "f32", k=(0, k.shape), v=(0, v.shape))
