"""The guests' name server, and the domain rules that rest on it."""

import socket

import pytest

from aenv_cli.runtime.network import NAMESERVER, EgressRules, attachment, resolver
from tests.network.harness import OTHER, PRIVATE, WEB, only, talk
from tests.support.netns import DNS_ADDRESS, DnsZone, needs_namespaces

pytestmark = needs_namespaces


@pytest.mark.parametrize("tcp", [False, True], ids=["udp", "tcp"])
def test_queries_are_forwarded(world, node, tcp):
    world.dns.records["notes.test"] = ['TXT "hello"']
    guest = node.guest()
    assert guest.resolve("WEB.test", tcp=tcp) == [WEB]
    assert guest.resolve("missing.test", tcp=tcp) == "NXDOMAIN"
    assert guest.resolve("web.test", kind="AAAA", tcp=tcp) == []
    assert guest.resolve("web.test", kind="ANY", tcp=tcp) == "REFUSED"
    assert guest.ask("notes.test", "TXT", tcp=tcp).answer[0][0].strings == (b"hello",)


def test_a_large_answer_comes_whole_over_tcp(world, node):
    addresses = sorted(f"203.0.113.{number}" for number in range(100, 250))
    world.dns.records["many.test"] = [f"A {address}" for address in addresses]
    guest = node.guest()
    assert "TC" in guest.ask("many.test").to_text()
    assert guest.resolve("many.test", tcp=True) == addresses


def test_the_hosts_resolvers_are_tried_in_turn_and_read_anew(world, host, start_node, tmp_path, monkeypatch):
    monkeypatch.setattr(resolver, "UPSTREAM_TIMEOUT", 0.5)
    stub = DnsZone()
    stub.records["web.test"] = [f"A {OTHER}"]
    world.serve_dns(host, "127.0.0.53", stub)
    conf = tmp_path / "resolv.conf"
    guest = start_node(resolv_conf=conf).guest()
    for text, expected in [
        ("\ufeffnameserver 127.0.0.53\r\n# a comment\r\noptions edns0\r\n", [OTHER]),
        (f"nameserver what\nnameserver 127.0.0.54\nnameserver {DNS_ADDRESS}\n", [WEB]),
        ("nameserver 127.0.0.54\n", "SERVFAIL"),
    ]:
        conf.write_text(text)
        assert guest.resolve("web.test") == expected


def test_malformed_messages_do_not_stop_the_server(node):
    guest = node.guest()
    for wire in (b"", b"\0" * 12, b"\xff" * 1400, b"\0\1\0\0\0\1" + b"\0" * 6 + b"\xc0\x0c"):
        guest.send_datagram(wire, (NAMESERVER, 53))
    with guest.connect(NAMESERVER, 53) as oversized, guest.connect(NAMESERVER, 53) as _idle:
        oversized.sendall(b"\xff\xff")
        assert oversized.recv(1) == b""
        assert guest.resolve("web.test", tcp=True) == guest.resolve("web.test") == [WEB]


def test_an_allowed_domain_opens_with_its_answer(world, node):
    guest = node.guest("a", only("web.test"))
    world.dns.asked.clear()
    assert guest.fetch(WEB) is None
    assert guest.resolve("other.test") == guest.resolve("deep.www.web.test") == "REFUSED"
    assert guest.resolve("web.test") == [WEB]
    assert (guest.fetch(WEB), guest.fetch(OTHER), guest.fetch(DNS_ADDRESS, 53)) == ("web", None, None)
    assert world.dns.asked == ["web.test"]
    assert node.guest("b", only("web.test")).fetch(WEB) is None


def test_a_wildcard_follows_cnames_but_opens_nothing_private(node):
    guest = node.guest("a", only("*.web.test", "private.test"))
    assert (guest.resolve("deep.www.web.test"), guest.resolve("web.test")) == ([OTHER], "REFUSED")
    assert guest.resolve("private.test") == [PRIVATE]
    assert (guest.fetch(OTHER), guest.fetch(PRIVATE)) == ("other", None)


def test_with_egress_off_no_query_leaves(world, node):
    world.dns.asked.clear()
    assert node.guest("a", EgressRules.parse(internet=False)).resolve("web.test") == "REFUSED"
    assert world.dns.asked == []


def test_an_update_keeps_the_addresses_of_the_names_that_it_allows(node):
    guest = node.guest()
    assert guest.resolve("web.test") + guest.resolve("other.test") == [WEB, OTHER]
    with guest.connect(WEB) as connection:
        node.update("a", only("web.test"))
        assert (talk(connection)[0], guest.fetch(OTHER)) == ("web", None)
    node.update("a", only("other.test"))
    assert (guest.fetch(WEB), guest.fetch(OTHER)) == (None, "other")


def test_cached_answers_still_work_after_a_resume_and_in_a_fork(node):
    guest = node.guest("a", only("web.test", "other.test"))
    assert guest.resolve("web.test") + guest.resolve("other.test") == [WEB, OTHER]
    learnt = node.network.learnt("a")
    assert learnt == {"web.test": (WEB,), "other.test": (OTHER,)}
    fork = node.guest("b", only("web.test"), learnt=learnt)
    assert (fork.fetch(WEB), fork.fetch(OTHER)) == ("web", None)
    guest.unplug()
    node.detach("a")
    guest.plug(node.attach("a", only("web.test", "other.test"), learnt=learnt))
    assert (guest.fetch(WEB), guest.fetch(OTHER)) == ("web", "other")


def test_the_oldest_answers_close_at_the_limit(world, node, monkeypatch):
    monkeypatch.setattr(attachment, "MAX_LEARNT", 4)
    guest = node.guest("a", only("*.test"))
    guest.resolve("web.test")
    for number in range(3):
        world.dns.records[f"n{number}.test"] = [f"A 203.0.113.{100 + number}"]
        guest.resolve(f"n{number}.test")
    assert guest.fetch(WEB) == "web"
    guest.resolve("other.test")
    assert (guest.fetch(WEB), guest.fetch(OTHER)) == (None, "other")
    assert list(node.network.learnt("a")) == ["n1.test", "n2.test", "other.test"]


def test_udp_to_a_denied_address_is_refused(node):
    with node.guest("a", only("web.test")).namespace.socket(socket.SOCK_DGRAM) as udp:
        udp.connect((DNS_ADDRESS, 53))
        udp.send(b"query")
        with pytest.raises(OSError, match="No route to host"):
            udp.recv(100)
