import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from aenv_cli.errors import CorruptData, Incompatible, LimitExceeded
from aenv_cli.registry.objects import blob_key
from aenv_cli.registry.objects.directory import DirectoryStore
from aenv_cli.registry.stores import Collected, claims, collect_store, delete_snapshot
from tests.registry.hosts import LOCAL, fails, manifest_of, noise
from tests.support.oci import tar_of, write_layout

DATA = noise(4096)


def test_what_nothing_refers_to_is_freed(host, other, store):
    base, top = host.new_layer(DATA), host.new_layer(noise(8192, 1))
    host.push(manifest_of(base), f"{store.url}/s1", store.access)
    host.push(manifest_of(base, top), f"{store.url}/s2", store.access)
    host.push(manifest_of(top), f"{store.url}/blobs/nested", store.access)
    for key in ("blobs/notes.txt", "snapshots/README", "layers/mine.json"):
        store.objects.put(key, b"not aenv's")
    assert collect_store(store.url, store.access) == Collected(0, 0)

    delete_snapshot(f"{store.url}/s2", store.access)
    planned = collect_store(store.url, store.access, dry_run=True)
    assert planned.objects == 2 and planned.bytes > 8192
    assert collect_store(store.url, store.access) == planned
    assert [len(store.keys(folder)) for folder in ("blobs", "layers", "snapshots", "claims")] == [2, 2, 2, 0]
    assert other.read(other.pull(f"{store.url}/s1", store.access).disk, 4096) == DATA
    other.pull(f"{store.url}/blobs/nested", store.access, eager=True)


def test_converted_images_stay(host, tmp_path):
    host.pull_image(write_layout(tmp_path / "app", [tar_of({"a": b""})]), store=f"file://{tmp_path}/store")
    assert collect_store(f"file://{tmp_path}/store", LOCAL) == Collected(0, 0)
    next((tmp_path / "store/images").iterdir()).unlink()
    assert collect_store(f"file://{tmp_path}/store", LOCAL).objects == 4


@pytest.mark.parametrize(("text", "kind"), [("{", CorruptData), ('{"version": 2}', Incompatible)])
def test_an_unreadable_manifest_stops_everything(host, tmp_path, text, kind):
    host.push(manifest_of(host.new_layer(DATA)), f"file://{tmp_path}/store/s1")
    (tmp_path / "store/snapshots/s1.json").write_text(text)
    with fails(kind, "s1.json"):
        collect_store(f"file://{tmp_path}/store", LOCAL)
    assert len(list((tmp_path / "store/blobs").iterdir())) == 1


class Gate:
    """Runs `action` to its end just before the Nth call on a store."""

    def __init__(self, monkeypatch):
        self.lock = threading.RLock()
        self.calls, self.at, self.action = 0, None, None
        for method in ("get", "stat", "put", "upload", "entries", "delete"):
            monkeypatch.setattr(DirectoryStore, method, self._gated(getattr(DirectoryStore, method)))

    def _gated(self, method):
        def gated(*args, **options):
            if self.at is not None:
                with self.lock:
                    self.calls += 1
                    if self.calls == self.at:
                        self.at = None
                        self.action()
            return method(*args, **options)

        return gated


@pytest.mark.parametrize("first", ["push", "gc"])
def test_a_push_and_a_collection_interrupt_each_other_at_every_step(new_host, tmp_path, monkeypatch, first):
    gate, host = Gate(monkeypatch), new_host()
    for step in range(1, 1000):
        url = f"file://{tmp_path}/{step}"
        # The push skips one layer, which is garbage when it begins, and uploads the other.
        manifest = manifest_of(host.new_layer(DATA), host.new_layer(DATA, 4096))
        host.push(manifest_of(manifest.layers[0]), f"{url}/old")
        delete_snapshot(f"{url}/old", LOCAL)
        parties = [partial(host.push, manifest, f"{url}/new"), partial(collect_store, url, LOCAL)]
        outer, gate.action = parties if first == "push" else reversed(parties)
        gate.calls, gate.at = 0, step
        outer()
        if gate.at is not None:
            break
        reader = new_host()
        assert reader.read(reader.pull(f"{url}/new", eager=True).disk, 8192) == DATA * 2, step
    assert step > 12


def test_pushes_beside_constant_collection(new_host, store):
    done = threading.Event()

    def collect():
        while not done.wait(0.005):
            collect_store(store.url, store.access)

    def push(number):
        host = hosts[number]
        for _ in range(5):
            host.push(manifest_of(layer), f"{store.url}/s{number}", store.access)
            assert store.objects.stat(blob_key(host.layers.copies(layer)[0].digest))
            delete_snapshot(f"{store.url}/s{number}", store.access)

    hosts = [new_host(), new_host()]
    layer = hosts[0].new_layer(DATA)
    os.link(hosts[0].layers.path(layer), hosts[1].layers.path(layer))
    with ThreadPoolExecutor(3) as pool:
        collector = pool.submit(collect)
        try:
            list(pool.map(push, range(2)))
        finally:
            done.set()
        collector.result()
    collect_store(store.url, store.access)
    assert store.keys("blobs") == store.keys("layers") == store.keys("claims") == []


def test_what_killed_processes_left_blocks_nothing_and_goes_when_old(host, other, tmp_path):
    url, layer = f"file://{tmp_path}/store", host.new_layer(DATA)
    host.push(manifest_of(layer), f"{url}/s1")
    delete_snapshot(f"{url}/s1", LOCAL)
    digest = host.layers.copies(layer)[0].digest
    for side in ("push", "gc"):
        claims.Claims(DirectoryStore(url), side).take({digest})
    (tmp_path / f"store/blobs/.{'0' * 32}.partial").touch()

    assert collect_store(url, LOCAL) == Collected(0, 0)
    assert host.push(manifest_of(layer), f"{url}/s2").layers_uploaded == 1
    assert host.layers.copies(layer)[0].digest != digest

    for path in (tmp_path / "store").rglob("*"):
        os.utime(path, (0, time.time() - claims.ABANDONED_SECONDS - 1))
    assert collect_store(url, LOCAL).objects == 4
    assert other.read(other.pull(f"{url}/s2").disk, 4096) == DATA


def test_a_push_that_outlives_its_claims_gives_up(host, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "WORK_SECONDS", -1)
    with fails(LimitExceeded, "hours"):
        host.push(manifest_of(host.new_layer(DATA)), f"file://{tmp_path}/store/s1")
    assert not (tmp_path / "store/snapshots").exists()
