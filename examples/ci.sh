#!/usr/bin/env bash
# A CI job: build once, run each check in a fork of the result, and keep a failed check's sandbox to look into.
#
#     examples/ci.sh PROJECT_FOLDER BUILD_COMMAND CHECK_COMMAND...
#
# TEMPLATE names the image; the default needs no registry.
set -euo pipefail
project=$1 build=$2
shift 2

builder=$(aenv start -d "${TEMPLATE:-tiny}" --label ci --timeout 3600)
trap 'aenv rm "$builder"' EXIT
aenv upload "$builder" "$project/." /project
aenv exec -w /project "$builder" sh -c "$build"

check() {
    local sandbox
    sandbox=$(aenv fork "$builder")
    if aenv exec -w /project "$sandbox" sh -c "$1"; then
        aenv rm "$sandbox"
        echo "passed: $1"
    else
        aenv pause "$sandbox"
        echo "FAILED: $1; look into it with: aenv connect $sandbox"
        return 1
    fi
}

jobs=()
for command in "$@"; do
    check "$command" &
    jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do
    wait "$job" || status=1
done
exit "$status"
