from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.errors import Forbidden, InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.environment import proxy_for
from aenv_cli.registry.reference import ImageRef, LocalRef, SnapshotRef, default_name, mirrored, parse_source
from tests.registry.hosts import LOCAL, fails

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "expected", "name"),
    [
        ("ubuntu", ImageRef("docker.io", "library/ubuntu", "latest"), "ubuntu"),
        ("ubuntu:22.04", ImageRef("docker.io", "library/ubuntu", "22.04"), "ubuntu"),
        ("index.docker.io/me/app:V1", ImageRef("docker.io", "me/app", "V1"), "app"),
        ("docker://GHCR.io/a/b__c", ImageRef("ghcr.io", "a/b__c", "latest"), "b__c"),
        ("localhost/app", ImageRef("localhost", "app", "latest"), "app"),
        ("host:5000/app:5000", ImageRef("host:5000", "app", "5000"), "app"),
        ("[::1]:5000/app", ImageRef("[::1]:5000", "app", "latest"), "app"),
        (f"me/app@{DIGEST}", ImageRef("docker.io", "me/app", "", DIGEST), "app"),
        (f"me/app:1@{DIGEST}", ImageRef("docker.io", "me/app", "1", DIGEST), "app"),
        ("oci:/my images/app", LocalRef("oci", Path("/my images/app")), "app"),
        ("oci:/none/app:me/app:1", LocalRef("oci", Path("/none/app"), "me/app:1"), "app"),
        ("docker-archive:/my app.TAR.gz", LocalRef("docker-archive", Path("/my app.TAR.gz")), "my-app"),
        ("s3://bucket/s1", SnapshotRef("s3://bucket", "s1"), "s1"),
        ("S3://bucket//a/b//s1", SnapshotRef("s3://bucket/a/b", "s1"), "s1"),
        ("file://localhost/a b/s1", SnapshotRef("file:///a b", "s1"), "s1"),
    ],
)
def test_sources(text, expected, name):
    assert parse_source(text, LOCAL) == expected
    assert default_name(text) == name


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "Ubuntu",
            "a b",
            "a/../b",
            "a:",
            "a:b?c",
            "a\n",
            "a@sha256:12",
            "https://host.test/a",
            "a" * 300,
        ),
        *("host:99999/a", "[::g]/a", "[:::]/a", "1.2.3.999/a", "oci:relative", "oci:/a\0b"),
        *("s3://bucket", "s3://bucket/", "s3:///a", "s3://b/../a", "s3://b/a/..", "s3://b/\udcff/a"),
        *("file://dir/a", "file:///a", "s3://b/" + "a/" * 500 + "a"),
    ],
)
def test_bad_sources(text):
    with fails(InvalidInput, "invalid"):
        parse_source(text, LOCAL)


@pytest.mark.parametrize(
    "text", ["oci:/a", "oci-archive:/a", "docker-archive:/a", "file:///a/b", "FILE:///a/b"]
)
def test_host_paths_need_the_unix_socket(text):
    with fails(Forbidden, "over the network"):
        parse_source(text, Access())


@given(st.lists(st.sampled_from(["a", "B", "1", ".", ":", "/", "@", "-", "[::1]", "s3://", "oci:/", DIGEST])))
def test_what_parses_prints_to_the_same(parts):
    with suppress(InvalidInput):
        ref = parse_source("".join(parts), LOCAL)
        assert parse_source(str(ref), LOCAL) == ref


@pytest.mark.parametrize(
    ("mirror", "text", "expected"),
    [
        ("http://mirror.test:5000/", "debian", "mirror.test:5000/library/debian:latest"),
        ("mirror.test/hub", "me/app:1", "mirror.test/hub/me/app:1"),
        ("https://mirror.test/v2/", "me/app:1", "mirror.test/me/app:1"),
        ("mirror.test", "other.test/app:1", "other.test/app:1"),
    ],
)
def test_a_mirror_stands_in_for_docker_hub_alone(mirror, text, expected):
    assert str(mirrored(parse_source(text, LOCAL), Access(mirror=mirror))) == expected


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://a.test", "", True),
        ("http://a.test", "", False),
        ("https://127.0.0.1:5000", "", False),
        ("https://a.test", "*", False),
        ("https://b.a.test", "x, .A.test", False),
        ("https://ba.test", "a.test", True),
        ("https://a.test:5000", "a.test:5000", False),
        ("https://a.test", "a.test:5000", True),
        ("https://192.0.2.7", "192.0.2.0/24", False),
    ],
)
def test_choice_of_proxy(url, no_proxy, proxied):
    chosen = proxy_for(url, {"https_proxy": "proxy.test:3128", "NO_PROXY": no_proxy})
    assert chosen == ("http://proxy.test:3128" if proxied else None)
