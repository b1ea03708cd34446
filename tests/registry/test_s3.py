"""What is particular to S3: credentials, parts, pages and faults."""

import json

import pytest

from aenv_cli.errors import InvalidInput, NotFound, RemoteError
from aenv_cli.registry.access import Access
from aenv_cli.registry.objects import open_store
from aenv_cli.registry.objects import s3 as s3_module
from aenv_cli.registry.objects.aws import Connection
from tests.registry.front import front_of, tunnel_proxy
from tests.registry.hosts import fails, manifest_of, noise
from tests.support.servers import free_port, s3_server


@pytest.fixture
def front(s3):
    with front_of(s3.endpoint.removeprefix("http://")) as front:
        front.access = Access(env=s3.env | {"AWS_ENDPOINT_URL": f"http://{front.host}"})
        yield front


def error_of(code):
    return f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()


def works(access, name):
    store = open_store(f"s3://bucket/{name}", access)
    return store.put("probe", b"x") and store.get("probe", 9) == b"x"


def test_large_layers_go_in_parts_and_faults_are_retried(host, other, s3, front, name):
    data = noise(s3_module.PART_BYTES + 2**20)
    manifest = manifest_of(host.new_layer(data))
    faults = [
        ("PUT", "partNumber=2", lambda x: x.answer(503, error_of("SlowDown"))),
        ("POST", "uploadId", lambda x: x.answer(200, error_of("InternalError"))),
        ("POST", "uploadId", lambda x: x.forward(cut_at=1)),
        ("GET", "/blobs/", lambda x: x.forward(cut_at=3 * 2**20)),
    ]
    front.fault = lambda x: (
        faults and x.command == faults[0][0] and faults[0][1] in x.path and faults.pop(0)[2](x)
    )
    host.push(manifest, f"s3://bucket/{name}/s1", front.access)
    other.pull(f"s3://bucket/{name}/s1", front.access, eager=True)
    assert (other.read(manifest.disk, len(data)), faults) == (data, [])
    assert [len(front.requests("PUT", f"partNumber={n}")) for n in (1, 2)] == [1, 2]
    assert front.requests("GET", "/blobs/")[1].headers["Range"].startswith(f"bytes={3 * 2**20}-")


def test_a_refused_upload_is_aborted(host, s3, front, name):
    front.fail("PUT", "partNumber=2", lambda exchange: exchange.answer(403, error_of("AccessDenied")))
    with fails(RemoteError, "AccessDenied"):
        host.push(
            manifest_of(host.new_layer(noise(s3_module.PART_BYTES))), f"s3://bucket/{name}/s1", front.access
        )
    assert len(front.requests("DELETE", "uploadId")) == 1
    assert s3.sizes(name) == {}


def test_listings_are_paged(front, name, monkeypatch):
    monkeypatch.setattr(s3_module, "PAGE_SIZE", 2)
    store, keys = open_store(f"s3://bucket/{name}", front.access), [f"a/{n}" for n in range(5)]
    for key in [*keys, "a/deeper/0", "ab/0"]:
        store.put(key, b"")
    assert [entry.key for entry in store.entries("a/")] == keys
    assert len(front.requests("GET", "list-type")) == 3


def test_a_server_without_conditional_writes(front, name):
    front.fault = lambda x: "If-None-Match" in x.headers and x.answer(501, error_of("NotImplemented"))
    store = open_store(f"s3://bucket/{name}", front.access)
    assert [store.put("key", data, replace=False) for data in (b"1", b"2")] == [True, False]
    assert store.get("key", 9) == b"1"


def test_buckets_that_cannot_be_used(host, s3):
    manifest = manifest_of(host.new_layer(noise(512)))
    for bucket, env, kind, words in [
        ("absent", {}, NotFound, "no bucket 'absent'"),
        ("bucket", {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}, RemoteError, "does not answer"),
        ("bucket", {"AWS_ENDPOINT_URL": "127.0.0.1 9"}, InvalidInput, "AWS settings"),
        *(
            [("bucket", {"AWS_SECRET_ACCESS_KEY": "x"}, RemoteError, "SignatureDoesNotMatch")]
            * s3.checks_keys
        ),
    ]:
        with fails(kind, words):
            host.push(manifest, f"s3://{bucket}/s1", Access(env=s3.env | env))
    assert (host.layers.copies(manifest.layers[0]), list((host.folder / "remotes").iterdir())) == ((), [])


def test_the_callers_environment_never_mixes_with_the_nodes(s3, name, monkeypatch):
    if not s3.checks_keys:
        pytest.skip("moto takes any key")
    for variable, value in s3.env.items():
        monkeypatch.setenv(variable, value)
    assert works(Access(), name)
    keyless = {"AWS_ENDPOINT_URL": s3.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    for local_paths in (False, True):
        with fails(RemoteError, "AccessDenied"):
            works(Access(env=keyless, local_paths=local_paths), name)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the node's")
    assert works(Access(env=s3.env | {"AWS_REGION": "eu-west-1"}), name)


def test_profiles_and_credential_programs(s3, tmp_path, name):
    (tmp_path / ".aws").mkdir()
    keys = {"Version": 1, "AccessKeyId": s3.access_key, "SecretAccessKey": s3.secret_key}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / ".aws/config").write_text(
        f"[profile saved]\r\nendpoint_url = {s3.endpoint}\r\n"
        f"[profile program]\r\ncredential_process = cat {tmp_path}/keys.json\r\n"
    )
    (tmp_path / ".aws/credentials").write_text(
        f"[saved]\naws_access_key_id = {s3.access_key}\naws_secret_access_key = {s3.secret_key}\n"
    )

    def access(profile, *, local_paths=True, **env):
        env |= {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
        return Access(env={"AWS_PROFILE": profile, **env}, local_paths=local_paths)

    assert works(access("program", AWS_ENDPOINT_URL=s3.endpoint), name)
    connection = Connection(access("saved"))
    assert connection.client().meta.endpoint_url == s3.endpoint
    assert connection.settings.access_key == s3.access_key
    with fails(RemoteError, "profile .absent. could not be found"):
        works(access("absent", AWS_ENDPOINT_URL=s3.endpoint), name)
    connection = Connection(access("program", local_paths=False, AWS_ENDPOINT_URL=s3.endpoint))
    connection.client()
    assert connection.settings.access_key is None, "a caller on another host ran a program of this one"


def test_private_authorities_and_proxies(certificate, tmp_path, name):
    with s3_server(tmp_path, tls=certificate) as s3, tunnel_proxy() as proxy:
        with fails(RemoteError, "CERTIFICATE_VERIFY_FAILED"):
            works(Access(env=s3.env | {"AWS_CA_BUNDLE": ""}, local_paths=True), name)
        env = {"AWS_ENDPOINT_URL": s3.endpoint.replace("127.0.0.1", "server.test"), "HTTPS_PROXY": proxy.host}
        assert works(Access(env=s3.env | env, local_paths=True), name)
        assert proxy.requests("CONNECT", "server.test")


def test_one_url_on_two_servers(host, other, s3, tmp_path, name):
    first, second = (manifest_of(host.new_layer(noise(512, seed))) for seed in (1, 2))
    with s3_server(tmp_path / "second") as elsewhere:
        for manifest, server in ((first, s3), (second, elsewhere)):
            host.push(manifest, f"s3://bucket/{name}/s1", Access(env=server.env))
            other.pull(f"s3://bucket/{name}/s1", Access(env=server.env))
        assert [other.read(manifest.disk, 512) for manifest in (first, second)] == [
            noise(512, 1),
            noise(512, 2),
        ]
