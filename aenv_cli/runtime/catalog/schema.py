"""The catalog's tables. Each entry takes the format one version further; add entries, never edit them."""

MIGRATIONS = [
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        created REAL NOT NULL,
        sandbox_id TEXT NOT NULL,
        source TEXT NOT NULL,
        durable INTEGER NOT NULL,
        size INTEGER NOT NULL,
        -- What a power cut would take its sandboxes back to, until it is durable.
        predecessor TEXT REFERENCES snapshots,
        -- A cached snapshot is found by its key, and goes when its owner does.
        cache_key TEXT UNIQUE,
        owner TEXT,
        manifest TEXT NOT NULL
    );
    CREATE INDEX snapshots_by_kind ON snapshots (kind, created);
    CREATE INDEX snapshots_by_source ON snapshots (source) WHERE source != '';
    CREATE INDEX snapshots_by_predecessor ON snapshots (predecessor) WHERE predecessor IS NOT NULL;
    CREATE INDEX snapshots_by_owner ON snapshots (owner) WHERE owner IS NOT NULL;
    CREATE INDEX snapshots_unsynced ON snapshots (created) WHERE NOT durable;

    CREATE TABLE snapshot_layers (
        snapshot TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        layer TEXT NOT NULL,
        PRIMARY KEY (snapshot, layer)
    ) WITHOUT ROWID;
    CREATE INDEX snapshots_by_layer ON snapshot_layers (layer);

    CREATE TABLE names (name TEXT PRIMARY KEY, snapshot TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE);
    CREATE INDEX names_by_snapshot ON names (snapshot);

    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        name TEXT UNIQUE,
        state TEXT NOT NULL,
        started REAL NOT NULL,
        snapshot TEXT NOT NULL REFERENCES snapshots,
        salvage TEXT REFERENCES snapshots,
        record TEXT NOT NULL
    );
    CREATE INDEX sandboxes_by_start ON sandboxes (started, id);
    CREATE INDEX sandboxes_by_state ON sandboxes (state, started, id);
    CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot);
    CREATE INDEX sandboxes_by_salvage ON sandboxes (salvage) WHERE salvage IS NOT NULL;

    CREATE TABLE events (
        sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        time REAL NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX events_by_sandbox ON events (sandbox);
    """,
    """
    CREATE TABLE builds (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        name TEXT NOT NULL,
        status TEXT NOT NULL,
        snapshot TEXT NOT NULL,
        log TEXT NOT NULL,
        created REAL NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX builds_by_template ON builds (template);
    CREATE INDEX builds_by_name ON builds (name);
    CREATE INDEX builds_by_snapshot ON builds (snapshot);
    CREATE INDEX builds_by_log ON builds (log);

    CREATE TABLE build_logs (
        log TEXT NOT NULL,
        number INTEGER NOT NULL,
        time REAL NOT NULL,
        level TEXT NOT NULL,
        step TEXT NOT NULL,
        message TEXT NOT NULL,
        PRIMARY KEY (log, number)
    ) WITHOUT ROWID;
    """,
    # `share_chains` moves the rows and drops `snapshot_layers`. The index goes first, to make room for that.
    """
    DROP INDEX snapshots_by_layer;

    -- A link's ID is greater than that of the link below it, and is never used again.
    CREATE TABLE links (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        below INTEGER REFERENCES links,
        layer TEXT NOT NULL
    );
    CREATE INDEX links_by_layer ON links (layer, below);
    CREATE INDEX links_by_below ON links (below);

    CREATE TABLE chains (
        snapshot TEXT NOT NULL REFERENCES snapshots,
        -- Among the manifest's chains.
        position INTEGER NOT NULL,
        top INTEGER REFERENCES links,
        PRIMARY KEY (snapshot, position)
    ) WITHOUT ROWID;
    CREATE INDEX chains_by_top ON chains (top);
    """,
    """
    CREATE TABLE volumes (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        snapshot TEXT REFERENCES snapshots,
        record TEXT NOT NULL
    );
    CREATE INDEX volumes_by_snapshot ON volumes (snapshot);

    CREATE TABLE volume_claims (
        volume TEXT NOT NULL REFERENCES volumes ON DELETE CASCADE,
        sandbox TEXT NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (volume, sandbox)
    ) WITHOUT ROWID;

    ALTER TABLE snapshots ADD COLUMN project TEXT NOT NULL DEFAULT '';
    CREATE INDEX snapshots_by_project ON snapshots (project, kind, created) WHERE project != '';
    ALTER TABLE sandboxes ADD COLUMN project TEXT NOT NULL DEFAULT '';
    CREATE INDEX sandboxes_by_project ON sandboxes (project, started, id) WHERE project != '';
    """,
]
