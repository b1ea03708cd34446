#!/usr/bin/env bash
# Installs what aenv needs and shows its main job, in a scratch home. It needs no registry, S3 or KVM.
set -euo pipefail
# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

install_packages "${HOST_PACKAGES[@]}"
install_checkout ''

scratch=$(mktemp -d)
export AENV_HOME=$scratch/first AENV_NETWORK=none
unset AENV_URL
clean_up() {
    for home in first second; do
        AENV_HOME=$scratch/$home aenv daemon stop >/dev/null 2>&1 || true
    done
    rm -rf "$scratch"
}
trap clean_up EXIT

# Runs aenv, and shows the command and its time on standard error.
show() {
    local start=${EPOCHREALTIME/[.,]/}
    printf '\n$ aenv %s\n' "${*@Q}" | sed "s/'\([-[:alnum:]:/._]*\)'/\1/g" >&2
    aenv "$@"
    printf '  (%d ms)\n' $(((${EPOCHREALTIME/[.,]/} - start) / 1000)) >&2
}

say "The times are those of whole commands, Python's start included"
show pull tiny
id=$(show start -d tiny)
show exec "$id" sh -c 'echo hi > /f; sleep 999 >/dev/null 2>&1 &'
show pause "$id"
show resume "$id"
children=$(show fork "$id" -n 4)
show exec "${children##*$'\n'}" sh -c 'cat /f; pidof sleep'
show ls --output table
show snapshot "$id" --name s1
show push s1 "file://$scratch/store/s1"

say "Another home, as on another host"
AENV_HOME=$scratch/second
show pull "file://$scratch/store/s1"
show run s1 -- sh -c 'cat /f; pidof sleep'

say "Done. For a shell in a sandbox: .venv/bin/aenv start"
