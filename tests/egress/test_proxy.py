"""The proxy, between real clients behind a TAP device and real servers. No guest boots here."""

import hashlib
import itertools
import os
import ssl
import subprocess
import threading
from contextlib import ExitStack

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from aenv_cli.runtime.egress import SocksRequest, parse_domains
from aenv_cli.runtime.network import NAMESERVER, EgressRules
from aenv_cli.runtime.network.proxy.authority import Authority
from aenv_cli.runtime.network.proxy.protocol import Supplies
from aenv_cli.runtime.network.proxy_rules import ProxyRules
from tests.egress.conftest import SOCKS
from tests.egress.servers import HEADER, PASSWORD, TOKEN
from tests.network.harness import HOST, OTHER, PRIVATE, WEB, Guest, Node, only
from tests.support.netns import DNS_ADDRESS

SEED = bytes(range(32))
VALUES = {"~token": TOKEN, "~v2.abc": TOKEN, "sealed": PASSWORD}
_names = (f"guest{number}" for number in itertools.count())


def adding(*domains, headers=HEADER, rules=None, socks=None):
    proxy = ProxyRules(domains=parse_domains({one: [headers] for one in domains}), socks=socks)
    return (rules or EgressRules()).model_copy(update={"proxy": proxy})


def through_socks(password="sealed", **options):
    socks = SocksRequest(f"{SOCKS}:1080", "me", **options).parse()
    return socks.model_copy(update={"sealed_password": password})


@pytest.fixture(scope="module")
def node(running_world, tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("node"), running_world.add_host(HOST)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(running_world.web.certificate.cert))
        node = Node(running_world, host, folder, proxy_log=folder / "proxy.log")
        node.run(node.network.proxy.supply(Supplies(authority_seed=SEED, values=VALUES)))
        trusted = (one.certificate.cert.read_bytes() for one in (running_world.web, running_world.stranger))
        (folder / "ca.pem").write_bytes(b"".join([Authority(SEED).certificate(), *trusted]))
        (folder / "resolv.conf").write_text(f"nameserver {NAMESERVER}\n")
        yield node
        node.stop()
    host.ip("link del eth0")
    assert (folder / "proxy.log").read_text() == ""


class Caller(Guest):
    def __init__(self, world, node, rules):
        self.name, self._node, self._entries = next(_names), node, []
        super().__init__(world, node.attach(self.name, rules))
        self.namespace.run("mount", "--bind", node.run_dir / "resolv.conf", "/etc/resolv.conf")
        self._curl = ("curl", "-q", "-sSN", "-m20", "--noproxy", "*", "--cacert", node.run_dir / "ca.pem")

    def curl(self, *args, **options):
        done = self.namespace.run(*self._curl, *args, check=False, **options)
        return done.stdout or done.stderr

    def stream(self, *args):
        return subprocess.Popen(self.namespace.command(*self._curl, *args), stdout=subprocess.PIPE, text=True)

    def secured(self, name, port=443):
        context = ssl.create_default_context(cafile=self._node.run_dir / "ca.pem")
        return context.wrap_socket(self.connect(self.resolve(name)[0], port), server_hostname=name)

    def visits(self):
        async def collect():
            self._node.network.record(self.name, self._entries.extend)
            await self._node.network.flush_records(self.name)

        self._node.run(collect())
        return {entry.visit[:5] for entry in self._entries}


@pytest.fixture
def start(world, node):
    with ExitStack() as stack:

        def start(rules):
            guest = Caller(world, node, rules)
            stack.callback(node.detach, guest.name)
            stack.callback(guest.close)
            return guest

        yield start


def got_the_token(server):
    return {(one["host"], one["httpVersion"]) for one in server.take() if TOKEN in str(one)}


def test_a_header_is_added_in_each_protocol_and_only_for_its_domains(world, start):
    guest = start(adding("API.test.", "*.wild.test"))
    assert guest.curl("--http1.1", "-H", "authorization: mine", "https://api.test") == "welcome"
    assert guest.curl("--http2", "https://api.test", "https://api.test/again") == "welcome" * 2
    assert guest.curl("--http2", "http://a.wild.test") == "welcome"
    assert guest.curl("https://other.test", "http://other.test", f"http://{WEB}") == "who are you" * 3
    assert got_the_token(world.web) == {("api.test", "1.1"), ("api.test", "2.0"), ("a.wild.test", "1.1")}


def test_of_two_names_on_one_address_only_the_allowed_one_opens(world, start):
    guest = start(only("api.test"))
    assert guest.curl("https://api.test/open", "http://api.test/open") == "open api.test" * 2
    assert "resolve" in guest.curl("https://other.test/open")
    assert "access denied" in guest.curl("--resolve", f"other.test:443:{WEB}", "https://other.test/open")
    assert "not allowed" in guest.curl("-H", "Host: other.test", "http://api.test/open")
    assert "access denied" in guest.curl("-k", f"https://{WEB}/open")
    assert {one["host"] for one in world.web.take()} == {"api.test"}
    assert guest.visits() == {
        ("lookup", "allowed", "api.test", "", 0),
        ("lookup", "refused", "other.test", "", 0),
        *(("connection", "allowed", "api.test", WEB, port) for port in (80, 443)),
        *(("connection", "refused", "other.test", WEB, port) for port in (80, 443)),
        ("connection", "refused", "", WEB, 443),
    }


def test_connections_past_the_proxy_are_recorded_too(start):
    guest = start(EgressRules.parse(deny=[OTHER]))
    assert guest.curl("http://api.test/open") == "open api.test"
    assert guest.fetch(OTHER) is None
    assert guest.visits() == {
        ("lookup", "allowed", "api.test", "", 0),
        ("connection", "allowed", "api.test", WEB, 80),
        ("connection", "refused", "", OTHER, 80),
    }


def test_a_forged_host_or_address_takes_the_secret_nowhere_else(world, start):
    guest = start(adding("api.test"))
    assert "is for api.test" in guest.curl("--http1.1", "-H", "Host: other.test", "https://api.test")
    assert "curl: (" in guest.curl("--http2", "-H", "Host: other.test", "https://api.test")
    absolute = ("--request-target", "https://other.test/")
    assert "not a path" in guest.curl("--http1.1", *absolute, "https://api.test")
    assert "TRACE" in guest.curl("-X", "TRACE", "http://api.test")
    assert not world.web.take()
    # The proxy goes where the name leads, whichever address the guest has chosen.
    assert guest.curl("-H", "Host: api.test", "http://stranger.test") == "welcome"
    assert guest.curl("--resolve", f"api.test:443:{OTHER}", "https://api.test") == "welcome"
    assert not world.stranger.take()
    assert ("connection", "refused", "other.test", WEB, 443) in guest.visits()


def test_a_redirect_carries_no_secret(world, start):
    guest = start(adding("api.test"))
    for target in ("https://other.test/", "https://stranger.test/", "http://stranger.test/"):
        assert guest.curl("--location-trusted", f"https://api.test/redirect?to={target}") == "who are you"
    assert got_the_token(world.web) == {("api.test", "2.0")}
    assert not got_the_token(world.stranger)


def test_a_rebound_name_gets_no_secret_and_opens_nothing_private(world, start):
    world.dns.records |= {"stranger.test": [f"A {OTHER}"], "inside.test": [f"A {PRIVATE}"]}
    guest = start(adding("stranger.test", "inside.test"))
    assert "certificate of stranger.test is not trusted" in guest.curl("https://stranger.test")
    # The guest still holds an address that it may reach.
    assert "cannot connect" in guest.curl("--resolve", f"inside.test:80:{WEB}", "http://inside.test")
    assert "curl: (7)" in guest.curl("http://inside.test")
    assert not world.stranger.take() + world.web.take()


def test_a_rule_opens_nothing(world, start):
    guest = start(adding("api.test", rules=only("other.test")))
    assert guest.curl("https://other.test/open") == "open other.test"
    assert "access denied" in guest.curl("--resolve", f"api.test:443:{WEB}", "https://api.test")
    assert not got_the_token(world.web)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_streams_and_large_bodies_pass(start, version, tmp_path):
    guest, body = start(adding("api.test")), os.urandom(3 << 20)
    with guest.stream(version, "https://api.test/hold") as held:
        assert held.stdout.readline() == "first\n"
        guest.curl("https://api.test/release")
        assert held.stdout.read() == "last\n"
    (tmp_path / "body").write_bytes(body)
    with open(tmp_path / "body") as chunked:
        for source in (tmp_path / "body", "-"):
            answer = guest.curl(version, "-T", source, "https://api.test/digest", stdin=chunked)
            assert answer == hashlib.sha256(body).hexdigest()
    assert guest.curl(version, "https://api.test/big") == "x" * (8 << 20)


def test_a_websocket_passes(world, start):
    def echo(connection):
        for message in connection:
            connection.send(f"{message} {connection.request.headers['Authorization'] == f'Bearer {TOKEN}'}")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(world.web.certificate.cert, world.web.certificate.key)
    with world.web_host.call(serve, echo, WEB, 8443, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with connect(
            "ws://api.test:8443", sock=start(adding("api.test")).secured("api.test", 8443)
        ) as client:
            for message in ("one", "GET / HTTP/1.1\r\n\r\n" * 10_000):
                client.send(message)
                assert client.recv(20) == f"{message} True"


def test_a_randomized_placeholder_is_filled_only_where_the_guest_sends_it(start):
    value = "Bearer ${e2b.secrets.v2.abc}"
    guest = start(adding("api.test", headers={"Authorization": value}))
    assert guest.curl("-H", f"Authorization: {value}", "https://api.test") == "welcome"
    assert guest.curl("-H", f"Authorization: Bearer {TOKEN}", "https://api.test") == "who are you"


def test_a_secret_that_is_gone_fails_the_request(world, start):
    guest = start(adding("api.test", headers={"X-Key": "${e2b.secrets.gone}"}))
    assert "is gone" in guest.curl("--http1.1", "https://api.test")
    assert "is gone" in guest.curl("--http2", "https://api.test")
    assert not world.web.take()


def test_new_rules_cut_the_connections_that_they_forbid(node, start):
    guest = start(adding("api.test", rules=only("api.test", "other.test")))
    with guest.stream("https://api.test/hold") as held:
        assert held.stdout.readline() == "first\n"
        node.update(guest.name, only("other.test"))
        assert held.stdout.read() == ""
    assert held.returncode not in (0, 28)


def test_name_servers_open_beside_domains(start):
    guest = start(only("api.test").model_copy(update={"name_servers": (DNS_ADDRESS,)}))
    guest.connect(DNS_ADDRESS, 53).close()
    # An address that the node's own name server never told it.
    assert guest.curl("--resolve", f"api.test:443:{WEB}", "https://api.test/open") == "open api.test"
    assert "access denied" in guest.curl("--resolve", f"other.test:443:{WEB}", "https://other.test/open")
    with pytest.raises(ConnectionRefusedError):
        start(only("api.test")).connect(DNS_ADDRESS, 53)


def test_a_socks_server_carries_what_the_rules_allow(world, start):
    guest = start(adding("api.test", rules=only("api.test", OTHER), socks=through_socks()))
    assert guest.curl("https://api.test") == "welcome"
    assert guest.curl(f"http://{OTHER}/open") == f"open {OTHER}"
    assert "not allowed" in guest.curl("-H", "Host: other.test", f"http://{WEB}")
    assert world.socks.asked == [("api.test", 443), (OTHER, 80)]
    assert not world.stranger.take()


def test_a_socks_server_that_fails_is_not_bypassed(world, start):
    assert "refuses the login" in start(adding(socks=through_socks("wrong"))).curl("http://api.test/open")
    private = SocksRequest(f"{PRIVATE}:80").parse()
    assert "cannot connect" in start(adding(socks=private)).curl("http://api.test/open")
    assert not world.web.take()


def test_a_socks_server_in_tls_is_verified(world, start, monkeypatch):
    certificate, context = world.stranger.certificate, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate.cert, certificate.key)
    monkeypatch.setattr(world.socks, "tls", context)
    named = {"tls": True, "server_name": "stranger.test"}
    assert "not trusted" in start(adding(socks=through_socks(**named))).curl("http://api.test/open")
    guest = start(adding("api.test", socks=through_socks(**named, ca_cert=certificate.cert.read_text())))
    assert guest.curl("https://api.test") == "welcome"
