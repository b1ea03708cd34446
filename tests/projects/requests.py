"""What the walk sends. <KIND> stands for each way to name one of the other project's objects.

The asker has a sandbox and a network, both named "own". A new route needs an entry here only if it has a new
kind of parameter, or a body that names an object or that cannot be empty.
"""

# Parameters of a path or a query that name an object. A path's beginning before one narrows it.
PARAMETERS = {
    **dict.fromkeys(("sandbox", "sandbox_id", "sandboxID", "sandbox_ids"), "<sandbox>"),
    **dict.fromkeys(("volume", "volume_id", "/docker/volumes name"), "<volume>"),
    **dict.fromkeys(("network", "/docker/networks reference"), "<network>"),
    **dict.fromkeys(("snapshot", "template", "name", "reference"), "<saved>"),
    **dict.fromkeys(("/aenv/v1 reference", "new", "old"), "<anything>"),
    **dict.fromkeys(("build", "build_id"), "<build>"),
    "container": "<container>",
    "secret": "<secret>",
    "command_id": "<command>",
    "exec_id": "<exec>",
    "key": "<context>",
    "key_id": "<key>",
    "project": "<project>",
}
# Those that a route needs, and that name no object.
FILLERS = {
    "path": "/",
    "rest": "/<sandbox>",
    "tag": "default",
    "w": "1",
    "h": "1",
    "node": "a",
    "node_id": "a",
}

_PAST = [{"since": "2000-01-01T00:00:00Z", "until": "<now>"}]
QUERIES = {
    "GET /aenv/v1/events": _PAST,
    "GET /aenv/v1/events/own": _PAST,
    "GET /docker/events": _PAST,
    "GET /aenv/v1/sandbox/history": [{}, {"sandbox": "<removed>"}, {"sandbox": "their-removed"}],
    "DELETE /aenv/v1/sandbox/history": [{}, {"sandbox": "<removed>"}],
    "GET /aenv/v1/diff": [{}, {"new": "own", "old": "<anything>"}],
    "GET /aenv/v1/diff/patch": [{}, {"new": "own", "old": "<anything>"}],
    "POST /aenv/v1/sandbox/rollback": [{}, {"sandbox": "own"}],
    "POST /aenv/v1/sandbox/connect": [{}, {"sandbox": "own"}],
    "POST /aenv/v1/sandbox/disconnect": [{}, {"sandbox": "own"}],
    "POST /aenv/v1/volumes/files": [{"new": '{"name": "new"}'}],
    "GET /docker/containers/json": [
        {"all": "1"},
        *({"filters": f'{{"{by}": ["<container>"]}}'} for by in ("id", "name", "before", "since")),
    ],
    "GET /docker/images/json": [{}, {"filters": '{"before": ["<saved>"]}'}],
    "GET /docker/images/get": [{"names": "<saved>"}],
    "POST /docker/images/create": [{"fromImage": "<saved>"}],
    "POST /docker/images/{name:path}/tag": [{"repo": "taken"}],
    "POST /docker/images/prune": [{"filters": '{"dangling": ["false"]}'}],
    "POST /docker/volumes/prune": [{"filters": '{"all": ["true"]}'}],
    "POST /docker/containers/create": [{}],
    "POST /docker/containers/{container}/rename": [{"name": "renamed"}],
}

_CREATE = [{"templateID": "<saved>"}, {"templateID": "tiny", "volumeMounts": {"/data": "<volume>"}}]
_PUSH = [{"destination": "<server>/taken"}]
_STORE = [{"url": "file:///store"}]
_NEW_VOLUME = [{"name": "copy", "fromVolume": "<volume>"}, {"name": "copy", "image": "<saved>"}]
_CONTAINER = {"Image": "tiny", "Cmd": ["true"]}
BODIES = {
    "POST /sandboxes": _CREATE,
    "POST /v2/sandboxes": _CREATE,
    "POST /sandboxes-cold": [
        {"image": "<anything>"},
        {"image": "tiny", "attachedDrives": [{"driveID": "data", "source": {"image": "<saved>"}}]},
    ],
    "POST /sandboxes/{sandbox_id}/timeout": [{"timeout": 1}],
    "PUT /sandboxes/{sandbox_id}/paused-retention": [{"pausedRetentionSeconds": 3600}],
    "POST /v2/templates": [{"name": "their-template"}],
    "POST /v3/templates": [{"name": "their-template"}],
    "POST /v2/templates/{reference:path}/builds/{build_id}": [{"fromTemplate": "tiny"}],
    "POST /templates/tags": [{"target": "<saved>", "tags": ["taken"]}],
    "DELETE /templates/tags": [{"name": "<saved>", "tags": ["default"]}],
    "POST /secrets": [{"name": "their-secret", "value": "own"}],
    "POST /secrets/{secret}": [{"value": "changed"}],
    "POST /aenv/v1/secrets": [{"name": "new", "value": "own"}],
    "PUT /aenv/v1/secret": [{"value": "changed"}],
    "POST /volumes": [*_NEW_VOLUME, {"name": "their-folder"}],
    "POST /aenv/v1/sandboxes": [
        {"target": "<saved>"},
        {"target": "<anything>", "cold": True},
        {"target": "tiny", "mounts": [{"path": "/data", "volume": "<volume>"}]},
        {"target": "tiny", "networks": [{"network": "<network>"}]},
        {"target": "tiny", "headers": {"api.test": {"Authorization": "${e2b.secrets.<secret>}"}}},
        {"name": "their-container", "target": "tiny"},
    ],
    "POST /aenv/v1/sandbox/exec": [{"argv": ["env"]}],
    "POST /aenv/v1/sandbox/attach": [{"processID": 1}],
    "POST /aenv/v1/sandbox/timeout": [{"timeout": 1}],
    "POST /aenv/v1/sandbox/rollback": [{"snapshot": "<saved>"}],
    "POST /aenv/v1/sandbox/download": [{"path": "/"}],
    "POST /aenv/v1/sandbox/connect": [{"network": "<network>"}, {"network": "own"}],
    "POST /aenv/v1/sandbox/extension-params": [{"patch": {}}],
    "POST /aenv/v1/commands/{command_id}/signal": [{"signal": 9}],
    "POST /aenv/v1/commands/{command_id}/size": [{"columns": 1, "rows": 1}],
    "POST /aenv/v1/networks": [{"name": "their-network"}],
    "POST /aenv/v1/networks/start": [{"target": "<saved>"}],
    "POST /aenv/v1/snapshots/pull": [{"source": "<saved>"}],
    "POST /aenv/v1/snapshot/push": _PUSH,
    "POST /aenv/v1/volumes": _NEW_VOLUME,
    "POST /aenv/v1/volumes/prune": [{"every": True}],
    "POST /aenv/v1/volume/push": _PUSH,
    "POST /aenv/v1/logins/check": [{"registry": "registry.test"}],
    # These answer before they look. test_isolation.py waits for builds' ends.
    "POST /aenv/v1/builds": [{"dockerfile": "FROM <saved>", "names": ["built"], "triggerPaths": []}],
    "POST /aenv/v1/builds/pull": [{"source": "<saved>", "name": "pulled"}],
    **{f"POST /aenv/v1/store/{verb}": _STORE for verb in ("collect", "list", "remove")},
    "POST /docker/auth": [{"ServerAddress": "<server>"}],
    "POST /docker/containers/create": [
        _CONTAINER | {"Image": "<saved>"},
        _CONTAINER | {"HostConfig": {"VolumesFrom": ["<container>"]}},
        _CONTAINER | {"HostConfig": {"NetworkMode": "<network>"}},
        _CONTAINER | {"HostConfig": {"NetworkMode": "container:<container>"}},
        _CONTAINER | {"HostConfig": {"NetworkMode": "own", "Links": ["<container>:peer"]}},
    ],
    "POST /docker/networks/create": [{"Name": "new"}],
    "POST /docker/networks/{reference}/connect": [{"Container": "<container>"}],
    "POST /docker/networks/{reference}/disconnect": [{"Container": "<container>"}],
    "POST /docker/volumes/create": [{"Name": "their-volume", "DriverOpts": {"kind": "folder"}}],
}
