#!/usr/bin/env bash
# Runs three nodes, etcd and S3 on this host's loopback address, until Ctrl-C.
set -euo pipefail
# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

usage="usage: scripts/local-cluster.sh [--port PORT] [DIR]

  --port PORT   the first node's (8001); the other nodes, etcd and S3 take the next five
  DIR           keeps the state, for another run; without it a temporary folder is used and removed"

port=8001
folder=
while [ $# != 0 ]; do
    case $1 in
    --port) port=${2:?--port needs a number} && shift ;;
    -h | --help) echo "$usage" && exit ;;
    -*) echo "$usage" >&2 && exit 2 ;;
    *) folder=$1 ;;
    esac
    shift
done
[[ $port =~ ^[1-9][0-9]{0,4}$ ]] || fail "--port takes a number, not '$port'"

PATH=$PATH:$CHECKOUT/.venv/bin:$CHECKOUT/.tools/bin
command -v aenv >/dev/null || fail "aenv is not installed: run scripts/install.sh or scripts/quickstart.sh"
command -v etcd >/dev/null || fail "etcd is not installed: run 'sudo apt-get install etcd-server'"
command -v minio >/dev/null || fail "minio is not installed: conda-forge has it as minio-server"

scratch=
if [ -z "$folder" ]; then
    scratch=$(mktemp -d -t aenv-cluster.XXXXXX)
    folder=$scratch
fi
mkdir -p "$folder/s3/aenv"
folder=$(cd "$folder" && pwd)

nodes=()
services=()
stop() {
    trap '' INT TERM
    # The nodes first: they upload their sandboxes as they stop.
    for pid in "${nodes[@]}"; do kill "$pid" 2>/dev/null || true; done
    for pid in "${nodes[@]}"; do wait "$pid" || true; done
    for pid in "${services[@]}"; do kill "$pid" 2>/dev/null || true; done
    wait
    [ -z "$scratch" ] || rm -rf --one-file-system "$scratch"
}
trap stop EXIT
trap exit INT TERM

# Each gets a session of its own, so that Ctrl-C reaches only this script.
launch() {
    local name=$1
    shift
    setsid "$@" </dev/null >"$folder/$name.log" 2>&1 &
}

answers() {
    local status
    { printf 'GET %s HTTP/1.0\r\n\r\n' "$2" >&3 && read -r -t 5 _ status _ <&3; } 3<>"/dev/tcp/127.0.0.1/$1" &&
        [[ $status = 2* ]]
} 2>/dev/null

await() {
    local name=$1 pid=$2 deadline=$((SECONDS + 300))
    until answers "$3" "$4"; do
        if ! kill -0 "$pid" 2>/dev/null || [ $SECONDS -gt $deadline ]; then
            fail "$name did not start: $(tail -n 1 "$folder/$name.log")"
        fi
        sleep 0.2
    done
}

[ -s "$folder/secret" ] || (umask 077 && od -An -N20 -tx1 /dev/urandom | tr -d ' \n' >"$folder/secret")
secret=$(cat "$folder/secret")
etcd=http://127.0.0.1:$((port + 3))
peer=http://127.0.0.1:$((port + 4))
s3=127.0.0.1:$((port + 5))

say "Starting etcd and S3"
launch etcd etcd --data-dir "$folder/etcd" --auto-compaction-retention 10m \
    --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
    --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer"
services+=($!)
MINIO_ROOT_USER=aenv MINIO_ROOT_PASSWORD=$secret MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=on \
    launch s3 minio server --quiet --address "$s3" --certs-dir "$folder/certs" "$folder/s3"
services+=($!)
await etcd "${services[0]}" $((port + 3)) /health
await s3 "${services[1]}" $((port + 5)) /minio/health/cluster

say "Starting three nodes"
unset AENV_URL AWS_PROFILE AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3
export AENV_API_KEY=e2b_$secret AENV_NETWORK=${AENV_NETWORK:-user}
export AWS_ENDPOINT_URL=http://$s3 AWS_ACCESS_KEY_ID=aenv AWS_SECRET_ACCESS_KEY=$secret AWS_DEFAULT_REGION=us-east-1
for number in 1 2 3; do
    AENV_HOME=$folder/node$number launch "node$number" \
        aenv serve --listen "127.0.0.1:$((port + number - 1))" --etcd "$etcd" --store s3://aenv/cluster
    nodes+=($!)
done
for number in 1 2 3; do
    await "node$number" "${nodes[number - 1]}" $((port + number - 1)) /ready
done

say "The nodes are processes ${nodes[*]}, and their logs are in $folder. In another shell:"
printf 'export AENV_URL=http://127.0.0.1:%s AENV_API_KEY=e2b_%s\n' "$port" "$secret"
say "Then try: aenv node ls; aenv start -d; aenv node drain NODE. Ctrl-C stops it all."
wait "${services[@]}"
