#!/bin/sh
# The container's command. Its arguments go to `aenv serve`.
set -eu

# The guest kernel and the built-in templates come from the distribution's packages, once for each volume.
apt-get update -qq || echo "cannot update the package lists; what the volume holds must do" >&2
aenv doctor --fix >&2
exec aenv serve "$@"
