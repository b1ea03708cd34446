"""What a project's key may ask for. A route without a rule is the operator's alone, and fails a test."""

from enum import Enum, auto


class Rule(Enum):
    # It tells of nothing that anyone has, or checks a token or a signature of its own.
    KEYLESS = auto()
    OPERATOR = auto()
    # It reaches objects only through the node's services, which show a project its own.
    SCOPED = auto()
    # The same, and it takes disk space, so it is refused to a project that is over its quota.
    STORES = auto()
    # The same, but it brings data in and takes long anyway, so the project is measured afresh.
    IMPORTS = auto()


# A path as its route declares it, after the methods. A star stands for all.
_ROUTES = {
    Rule.KEYLESS: """
        GET /health
        PUT /signed/build-files/{key}
        GET,POST /volumecontent/{volume_id}/dir
        GET,PUT /volumecontent/{volume_id}/file
        GET,PATCH,DELETE /volumecontent/{volume_id}/path
    """,
    Rule.OPERATOR: """
        POST /api-keys
        PATCH,DELETE /api-keys/{key_id}
        GET /metrics
        GET /nodes
        GET,POST /nodes/{node_id}
        PATCH /templates/{reference:path}
        PATCH /v2/templates/{reference:path}
        POST /aenv/v1/fsck
        POST,DELETE /aenv/v1/keys
        POST /aenv/v1/node/stop
        GET,DELETE /aenv/v1/nodes
        POST /aenv/v1/nodes/drain
        POST /aenv/v1/nodes/uncordon
        PATCH,DELETE /aenv/v1/projects
        PUT,DELETE /aenv/v1/shared
        GET /aenv/v1/space
        POST /aenv/v1/space/collect
        POST /docker/build/prune
    """,
    Rule.STORES: """
        POST /sandboxes
        POST /sandboxes-cold
        POST /sandboxes/{sandbox_id}/fork
        POST /sandboxes/{sandbox_id}/snapshots
        POST /v2/sandboxes
        POST /aenv/v1/network/fork
        POST /aenv/v1/network/snapshot
        POST /aenv/v1/networks/start
        POST /aenv/v1/sandbox/fork
        POST /aenv/v1/sandbox/snapshot
        POST /aenv/v1/sandboxes
        POST /docker/commit
        POST /docker/containers/create
    """,
    Rule.IMPORTS: """
        GET /templates/{reference:path}/files/{key}
        POST /v2/templates
        POST /v2/templates/{reference:path}/builds/{build_id}
        POST /v3/templates
        POST /volumes
        POST /aenv/v1/builds
        PUT /aenv/v1/builds/context
        POST /aenv/v1/builds/pull
        POST /aenv/v1/snapshots/pull
        POST /aenv/v1/volumes
        POST /aenv/v1/volumes/files
        POST /docker/build
        POST /docker/images/create
        POST /docker/images/load
        POST /docker/volumes/create
    """,
    Rule.SCOPED: """
        * /access-tokens{rest:path}
        * /admin/{rest:path}
        GET /api-keys
        GET /default-templates
        GET /sandboxes
        GET /sandboxes/metrics
        GET,DELETE /sandboxes/{sandbox_id}
        POST /sandboxes/{sandbox_id}/connect
        GET,PATCH /sandboxes/{sandbox_id}/custom-extension-params
        GET /sandboxes/{sandbox_id}/logs
        GET /sandboxes/{sandbox_id}/metrics
        PUT /sandboxes/{sandbox_id}/network
        POST /sandboxes/{sandbox_id}/pause
        PUT /sandboxes/{sandbox_id}/paused-retention
        POST /sandboxes/{sandbox_id}/refreshes
        POST /sandboxes/{sandbox_id}/resume
        POST /sandboxes/{sandbox_id}/timeout
        GET,POST /secrets
        GET,POST,DELETE /secrets/{secret}
        GET /snapshots
        GET /snapshots/{reference:path}
        GET /teams
        * /teams/{rest:path}
        GET,POST /templates
        GET /templates/aliases/{reference:path}
        POST,DELETE /templates/tags
        GET,DELETE /templates/{reference:path}
        GET /templates/{reference:path}/builds
        GET /templates/{reference:path}/builds/{build_id}/logs
        GET /templates/{reference:path}/builds/{build_id}/status
        GET /templates/{reference:path}/tags
        GET /templates/{reference:path}/tags/count
        GET /templates/{reference:path}/tags/exists
        GET /templates/{reference:path}/tags/groups
        GET /templates/{reference:path}/tags/{tag}/assignments
        POST /templates/{rest:path}
        GET /unstable/sandboxes/{sandbox_id}/record
        GET /v2/sandboxes
        POST /v2/sandboxes/{sandbox_id}/connect
        GET /v2/sandboxes/{sandbox_id}/logs
        GET /v2/templates
        GET /v2/templates/{reference:path}
        GET /volumes
        GET,DELETE /volumes/{volume_id}
        DELETE /aenv/v1/build
        GET /aenv/v1/build/watch
        GET /aenv/v1/builds/context
        POST /aenv/v1/commands/{command_id}/input
        POST /aenv/v1/commands/{command_id}/signal
        POST /aenv/v1/commands/{command_id}/size
        GET /aenv/v1/diff
        GET /aenv/v1/diff/patch
        GET /aenv/v1/events
        GET /aenv/v1/events/own
        GET /aenv/v1/inspect
        GET /aenv/v1/keys
        POST /aenv/v1/logins/check
        GET,DELETE /aenv/v1/network
        POST /aenv/v1/network/pause
        POST /aenv/v1/network/resume
        GET,POST /aenv/v1/networks
        GET /aenv/v1/node
        GET /aenv/v1/projects
        GET,DELETE /aenv/v1/sandbox
        POST /aenv/v1/sandbox/attach
        POST /aenv/v1/sandbox/connect
        POST /aenv/v1/sandbox/disconnect
        POST /aenv/v1/sandbox/download
        GET /aenv/v1/sandbox/egress
        POST /aenv/v1/sandbox/exec
        GET,POST /aenv/v1/sandbox/extension-params
        POST /aenv/v1/sandbox/grade
        GET,DELETE /aenv/v1/sandbox/history
        GET /aenv/v1/sandbox/logs
        GET /aenv/v1/sandbox/output
        POST /aenv/v1/sandbox/pause
        GET /aenv/v1/sandbox/processes
        POST /aenv/v1/sandbox/resume
        POST /aenv/v1/sandbox/rollback
        GET,DELETE /aenv/v1/sandbox/sessions
        POST /aenv/v1/sandbox/stop
        POST /aenv/v1/sandbox/timeout
        POST /aenv/v1/sandbox/upload
        GET /aenv/v1/sandbox/wait
        GET /aenv/v1/sandboxes
        PUT,DELETE /aenv/v1/secret
        GET,POST /aenv/v1/secrets
        GET /aenv/v1/shared
        GET,DELETE /aenv/v1/snapshot
        POST /aenv/v1/snapshot/push
        GET /aenv/v1/snapshots
        GET /aenv/v1/stats
        POST /aenv/v1/store/collect
        POST /aenv/v1/store/list
        POST /aenv/v1/store/remove
        GET,DELETE /aenv/v1/volume
        POST /aenv/v1/volume/push
        GET /aenv/v1/volumes
        POST /aenv/v1/volumes/prune
        GET,HEAD /docker/_ping
        POST /docker/auth
        GET /docker/containers/json
        POST /docker/containers/prune
        DELETE /docker/containers/{container}
        HEAD,GET,PUT /docker/containers/{container}/archive
        POST /docker/containers/{container}/attach
        GET /docker/containers/{container}/changes
        POST /docker/containers/{container}/exec
        GET /docker/containers/{container}/export
        GET /docker/containers/{container}/json
        POST /docker/containers/{container}/kill
        GET /docker/containers/{container}/logs
        POST /docker/containers/{container}/pause
        POST /docker/containers/{container}/rename
        POST /docker/containers/{container}/resize
        POST /docker/containers/{container}/restart
        POST /docker/containers/{container}/start
        GET /docker/containers/{container}/stats
        POST /docker/containers/{container}/stop
        GET /docker/containers/{container}/top
        POST /docker/containers/{container}/unpause
        POST /docker/containers/{container}/wait
        GET /docker/distribution/{name:path}/json
        GET /docker/events
        GET /docker/exec/{exec_id}/json
        POST /docker/exec/{exec_id}/resize
        POST /docker/exec/{exec_id}/start
        POST /docker/grpc
        GET /docker/images/get
        GET /docker/images/json
        POST /docker/images/prune
        DELETE /docker/images/{name:path}
        GET /docker/images/{name:path}/get
        GET /docker/images/{name:path}/history
        GET /docker/images/{name:path}/json
        POST /docker/images/{name:path}/push
        POST /docker/images/{name:path}/tag
        GET /docker/info
        GET /docker/networks
        POST /docker/networks/create
        POST /docker/networks/prune
        GET,DELETE /docker/networks/{reference}
        POST /docker/networks/{reference}/connect
        POST /docker/networks/{reference}/disconnect
        POST /docker/session
        GET /docker/version
        GET /docker/volumes
        POST /docker/volumes/prune
        DELETE,GET /docker/volumes/{name}
        * /docker/{path:path}
    """,
}
RULES = {
    (method, path): rule
    for rule, table in _ROUTES.items()
    for methods, path in map(str.split, table.strip().splitlines())
    for method in methods.split(",")
}


def rule_of(method: str, path: str) -> Rule | None:
    return RULES.get((method, path)) or RULES.get(("*", path))
