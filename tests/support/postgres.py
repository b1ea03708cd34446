"""An image of the distribution's PostgreSQL that starts like Docker Hub's: it fills an empty data folder."""

from pathlib import Path

from aenv_cli.runtime.boot.packages import cached
from aenv_cli.runtime.templates.bootstrap import bootstrap

DATA = "/var/lib/postgresql/data"
CONFIG = {
    "Env": ["PATH=/usr/local/bin:/usr/bin:/bin", f"PGDATA={DATA}", "PGUSER=postgres"],
    "User": "postgres",
    "Cmd": ["start-postgres"],
    "Volumes": {DATA: {}},
    "StopSignal": "SIGINT",
}
# The distribution's own `psql` is a Perl program, which an emulated guest is slow to start.
_CUSTOMIZE = f"""
rm -rf /var/lib/postgresql/* /usr/lib/*/libLLVM* /usr/lib/*/libz3* /usr/lib/postgresql/*/lib/bitcode
ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin/
install -d -o postgres -g postgres -m 700 {DATA}
cat >/usr/local/bin/start-postgres <<'END'
#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb --no-locale --auth=trust --no-sync
    echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -k /tmp -c listen_addresses='*' -c jit=off -c shared_buffers=16MB
END
chmod +x /usr/local/bin/start-postgres
"""


def postgres_layer() -> Path:
    # Raise the number when the recipe changes, so that no cache keeps the old image.
    folder = cached("tests/postgres-2", lambda to: bootstrap(to / "layer.tar", ["postgresql"], _CUSTOMIZE))
    return folder / "layer.tar"
