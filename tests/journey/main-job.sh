#!/usr/bin/env bash
# usage: main-job.sh IMAGE SNAPSHOT_URL OTHER_HOME
set -euo pipefail

aenv pull "$1" --name deb >/dev/null
id=$(aenv start -d deb)
aenv exec "$id" sh -c 'echo hi > /f; nohup sleep 999 >/dev/null 2>&1 &'
aenv pause "$id" >/dev/null && aenv resume "$id" >/dev/null
for child in $(aenv fork "$id" -n 8); do
    aenv exec "$child" sh -c 'cat /f; pgrep -xc sleep'
done
aenv snapshot "$id" --name s1 >/dev/null
aenv push s1 "$2" >/dev/null
AENV_HOME=$3 aenv pull "$2" >/dev/null
echo 'cat /f; pgrep -xc sleep' | AENV_HOME=$3 aenv start s1
