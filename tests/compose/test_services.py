"""Compose projects of several services, with the real Compose."""

import json

import pytest

from tests.compose.conftest import WEB
from tests.docker.images import docker_save
from tests.network.harness import eventually
from tests.support import postgres
from tests.support.netns import needs_namespaces

pytestmark = needs_namespaces

IDLE = {"image": "tiny", "command": "sleep 86400", "stop_grace_period": "0s"}


def holding(client: str) -> list[str]:
    """A main process that passes the lines of /tmp/in to a client, over one connection."""
    return ["sh", "-c", f"mkfifo /tmp/in; exec 3<>/tmp/in; exec {client} <&3 >/tmp/out 2>&1"]


def healthy(test: str, interval: str = "300ms") -> dict:
    return {"healthcheck": {"test": test, "interval": interval, "retries": 1000}}


AFTER_DB = {"depends_on": {"db": {"condition": "service_healthy"}}}


def test_each_copy_of_a_project_has_its_own_volume_and_goes_on_with_the_connection(node, project):
    journal = ["nc", "-ll", "-p", "7000", "-e", "sh", "-c", "cat >> /data/journal"]
    db = IDLE | {"command": journal, "volumes": ["data:/data"]} | healthy("netstat -ltn | grep -q :7000")
    app = IDLE | {"command": holding("nc db 7000")} | healthy("test -e /tmp/out") | AFTER_DB
    shop = project(services={"db": db, "app": app}, volumes={"data": {}})
    shop("up", "--wait")
    shop.sh("app", "echo begun > /tmp/in")
    copies = shop.fork(node, 1)
    for one in (shop, *copies):
        one.sh("app", f"echo {one.name} > /tmp/in")
    for one in (shop, *copies):
        eventually(lambda one=one: one.sh("db", "cat /data/journal").split() == ["begun", one.name], 60)
        one("down", "-v")


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_four_forks_commit_their_own_ends_of_one_open_transaction(node, docker, project):
    image = docker_save((["postgres:test"], [postgres.postgres_layer().read_bytes()], postgres.CONFIG))
    docker("load", input=image)
    db = {"image": "postgres:test", "volumes": [f"data:{postgres.DATA}"], "restart": "unless-stopped"}
    app = IDLE | {"image": "postgres:test", "command": holding("psql -h db -At")}
    db |= healthy("pg_isready -h db", "3s")
    services = {"db": db, "app": app | healthy("test -e /tmp/out") | AFTER_DB}
    shop = project(services=services, volumes={"data": {}})
    shop("up", "--wait")

    def say(one, statements: str, last_answer: str) -> None:
        one.sh("app", f'echo "{statements}" > /tmp/in')
        eventually(lambda: one.sh("app", "tail -n 1 /tmp/out") == last_answer, 120)

    def rows(one) -> list[str]:
        return one.sh("app", "psql -h db -Atc 'SELECT word FROM orders ORDER BY id'").split()

    table = "CREATE TABLE orders (id serial, word text);"
    say(shop, f"{table} BEGIN; INSERT INTO orders (word) VALUES ('begun');", "INSERT 0 1")
    copies = shop.fork(node, 4)
    assert len({one.name for one in copies}) == 4
    for one in copies:
        assert rows(one) == []
        say(one, f"INSERT INTO orders (word) VALUES ('{one.name}'); COMMIT;", "COMMIT")
    say(shop, "ROLLBACK;", "ROLLBACK")
    assert [rows(one) for one in (shop, *copies)] == [[], *(["begun", one.name] for one in copies)]

    # What a copy has committed is in its volume, and outlives its containers.
    copies[0]("rm", "--stop", "--force", "--volumes")  # Only the anonymous ones go.
    copies[0]("up", "--wait")
    assert rows(copies[0]) == ["begun", copies[0].name]
    for one in (shop, *copies):
        one("down", "-v")


@pytest.mark.long
def test_networks_aliases_links_and_addresses_are_as_the_file_says(docker, project):
    serving = IDLE | {"command": "sh -c 'hostname -i > /tmp/index.html; exec httpd -f -h /tmp'"}
    serving |= healthy("wget -qO- 127.0.0.1")
    back = {"back": {"aliases": ["store"], "ipv4_address": "172.28.0.9"}}
    shop = project(
        services={
            "db": serving | {"networks": back},
            "app": IDLE | {"networks": ["front", "back"], "links": ["db:linked"]} | AFTER_DB,
            "proxy": IDLE | {"networks": ["front"]},
        },
        networks={"front": {}, "back": {"internal": True, "ipam": {"config": [{"subnet": "172.28.0.0/24"}]}}},
    )
    shop("up", "--wait")

    def reached(service: str, *hosts: str) -> list[str]:
        script = "; ".join(f"timeout 10 wget -qO- {host} 2>/dev/null || echo -" for host in hosts)
        return [line.split()[0] for line in shop.sh(service, script).splitlines()]

    assert reached("app", "db", "store", "linked", "shop-db-1", WEB) == [*["172.28.0.9"] * 4, "web"]
    assert (reached("proxy", "db", WEB), reached("db", WEB)) == (["-", "web"], ["-"])
    members = docker.json("network", "inspect", "shop_back")["Containers"].values()
    assert {one["Name"]: one["IPv4Address"] for one in members}["shop-db-1"] == "172.28.0.9/24"

    docker("network", "connect", "shop_back", "shop-proxy-1")
    docker("network", "disconnect", "shop_front", "shop-proxy-1")
    assert reached("proxy", "db", WEB) == ["172.28.0.9", "-"]
    docker("network", "disconnect", "shop_back", "shop-proxy-1")
    assert list(docker.json("container", "inspect", "shop-proxy-1")["NetworkSettings"]["Networks"]) == [
        "none"
    ]
    docker("network", "connect", "bridge", "shop-proxy-1")
    assert reached("proxy", WEB) == ["web"]
    shop("down", "-v")


@pytest.mark.long
def test_services_share_a_volume_and_a_new_container_keeps_an_anonymous_one(project, tmp_path):
    first = {
        "image": "tiny",
        "command": "sh -c 'echo prepared > /shared/note'",
        "volumes": ["shared:/shared"],
    }
    app = IDLE | {"volumes": ["shared:/shared:ro", "/own", "./logs:/logs"], "tmpfs": ["/fast"]}
    app["depends_on"] = {"first": {"condition": "service_completed_successfully"}}
    shop = project(services={"first": first, "app": app}, volumes={"shared": {}})
    shop("up", "-d")
    shop.sh("app", "cp /shared/note /own/; cp /shared/note /logs/; touch /fast/gone")
    assert (tmp_path / "logs/note").read_text() == "prepared\n"
    before = json.loads(shop("ps", "--format", "json", "app"))["ID"]
    shop("up", "-d", "--force-recreate")
    assert json.loads(shop("ps", "--format", "json", "app"))["ID"] != before
    assert shop.sh("app", "cat /own/note; ls /fast") == "prepared"
    shop("down", "-v")
