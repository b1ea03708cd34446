import pytest

from aenv_cli.errors import InvalidInput, NotFound
from tests.support.guests import sh


def test_another_size_costs_one_boot(client):
    boots = []
    for _ in range(2):
        with client.start("tiny", memory_mb=384, cpus=2, disk_mb=100_000) as sandbox:
            assert sh(sandbox, "nproc") == "2"
            assert 300 << 10 < int(sh(sandbox, "grep MemTotal /proc/meminfo").split()[1]) <= 384 << 10
            assert int(sh(sandbox, "df -m / | tail -n 1").split()[1]) > 95_000
            # Each line has its time to the microsecond, so no two boots log the same.
            boots.append(sh(sandbox, "dmesg | head -n 200"))
    assert "Linux version" in boots[0]
    assert boots[0] == boots[1]


def test_tiny_has_nohup(client):
    with client.start("tiny") as sandbox:
        assert sh(sandbox, "nohup sh -c 'kill -HUP $$; echo alive'") == "alive"


def test_start_command_lives_on_in_the_template(client):
    serve = "mkdir /www && echo hello >/www/index.html && exec httpd -f -p 8080 -h /www"
    client.pull("tiny", name="web", start_cmd=serve, probe=8080, ready_cmd="test -e /www/index.html")
    with client.start("web") as sandbox:
        assert sh(sandbox, "wget -qO- http://127.0.0.1:8080/") == "hello"


def test_failed_start_command_is_named_and_leaves_no_template(client):
    with pytest.raises(InvalidInput, match="exited with status 3: no such luck"):
        client.pull("tiny", name="broken", start_cmd="echo no such luck >&2; exit 3", probe=1)
    assert "broken" not in [name for one in client.snapshots() for name in one.names]


@pytest.mark.parametrize("cold", [False, True])
def test_id_of_a_removed_snapshot_is_not_taken_for_an_image(client, cold):
    with pytest.raises(NotFound, match=r"^no template or snapshot '0123456789abcdef0123'$"):
        client.start("0123456789abcdef0123", cold=cold)


def test_snapshot_keeps_its_size_and_its_data_when_its_name_is_taken(client):
    with client.start("tiny") as sandbox:
        first, second = sandbox.snapshot("work"), sandbox.snapshot("work")
    assert (client.snapshot("work").id, client.snapshot(first.id[:8]).names) == (second.id, ())
    with pytest.raises(InvalidInput, match="size cannot change"):
        client.start("work", memory_mb=512)
