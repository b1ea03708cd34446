"""Runs inside a closed host: E2B's SDK sets rules, a SOCKS server and HTTPS ports, as a project too."""

import os
import sys
from pathlib import Path

import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException, Secret

from tests.egress.conftest import SOCKS
from tests.egress.servers import HEADER, PASSWORD, TOKEN
from tests.support.netns import DNS_ADDRESS

CALL = "curl -sS https://api.test"
RULES = {"api.test": [{"transform": {"headers": HEADER}}]}
HTTPS_SERVER = """
import http.server, ssl
server = http.server.HTTPServer(("", 8443), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print(flush=True)
server.serve_forever()
"""


def rules_and_socks():
    secret = Secret.create("random", TOKEN, randomized_placeholder=True)
    with Sandbox.create("base", network={"rules": RULES}) as sandbox:
        assert sandbox.commands.run(CALL).stdout == "welcome"
        assert sandbox.get_info().network["rules"] == RULES
        value = f"Bearer {Secret.fill(secret)}"
        proxy = {"address": f"{SOCKS}:1080", "username": "me"}
        lists = {"allow_out": ["api.test"], "deny_out": [ALL_TRAFFIC], "dns_servers": [DNS_ADDRESS]}
        rules = {"api.test": [{"transform": {"headers": {"Authorization": value}}}]}
        sandbox.update_network({**lists, "rules": rules, "egress_proxy": {**proxy, "password": PASSWORD}})
        assert sandbox.commands.run(f"{CALL} -H 'Authorization: {value}'").stdout == "welcome"
        shown = sandbox.get_info().network
        assert {key: shown[key] for key in lists} == lists
        assert shown["egress_proxy"] == proxy
        assert "Authorization" not in str(shown)
        sandbox.update_network({})
        assert sandbox.commands.run("curl -sS http://api.test").stdout == "who are you"
        assert not {"rules", "egress_proxy", "dns_servers"} & set(sandbox.get_info().network)


def https_ports(pem):
    with Sandbox.create("base", network={"https_ports": [8443]}) as sandbox:
        sandbox.files.write("pem", pem)
        sandbox.files.write("server.py", HTTPS_SERVER)
        sandbox.files.write("big", "x" * 300_000)
        next(iter(sandbox.commands.run("python3 server.py", background=True, timeout=0)))
        routed = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8443"}
        answer = httpx.get(
            f"{os.environ['E2B_SANDBOX_URL']}/big", headers=routed, timeout=120, trust_env=False
        )
        assert answer.text == "x" * 300_000


def as_a_project(key):
    assert not Secret.list(api_key=key).next_items()
    with pytest.raises(SandboxException, match="none has that placeholder"):
        Sandbox.create("base", network={"rules": RULES}, api_key=key)
    Secret.create("token", "the project's own", api_key=key)
    with Sandbox.create("base", api_key=key) as sandbox:
        # Also when the operator sets the rule, it names the secrets of the sandbox's project.
        Sandbox.connect(sandbox.sandbox_id).update_network({"rules": RULES})
        assert sandbox.commands.run(CALL).stdout == "who are you"
        Secret.update("token", TOKEN, api_key=key)
        assert sandbox.commands.run(CALL).stdout == "welcome"


if __name__ == "__main__":
    rules_and_socks()
    https_ports("".join(Path(path).read_text() for path in sys.argv[2:]))
    as_a_project(sys.argv[1])
