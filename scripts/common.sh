# shellcheck shell=bash
# What the set-up scripts share. Source it; do not run it.

CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# What a node runs on. One QEMU emulates the other architecture. mmdebstrap makes the built-in `base` template.
# shellcheck disable=SC2034  # The scripts that source this use it.
HOST_PACKAGES=(qemu-system-x86 qemu-system-arm fuse3 e2fsprogs util-linux nftables mmdebstrap ca-certificates)

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        fail "this step needs root, and sudo is not installed: $*"
    fi
}

install_packages() {
    command -v apt-get >/dev/null || fail "this script needs Debian or Ubuntu; elsewhere, install by hand: $*"
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    # aenv downloads the guest kernel and busybox through apt, so it needs the lists even if nothing is missing.
    if [ ${#missing[@]} != 0 ] || ! apt-cache show busybox-static 2>/dev/null | grep '^Filename:' >/dev/null; then
        say "Updating the package lists"
        as_root apt-get update -qq || say "Some package lists could not be updated"
    fi
    if [ ${#missing[@]} != 0 ]; then
        say "Installing ${missing[*]}"
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
    fi
}

find_python() {
    local python
    for python in "${PYTHON:-python3}" python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

make_environment() {
    local python
    [ -x "$1/bin/pip" ] && return
    # Debian leaves venv out of python3, and Ubuntu 22.04's python3 is too old.
    find_python >/dev/null || install_packages python3-venv
    find_python >/dev/null || install_packages python3.11-venv
    python=$(find_python) || fail "aenv needs Python 3.11 or later; set PYTHON to one"
    "$python" -m venv "$1"
}

# Installs the checkout into its own .venv, with the given extras, and puts that on PATH.
install_checkout() {
    make_environment "$CHECKOUT/.venv"
    say "Installing aenv into .venv (the first time compiles the guest agent)"
    "$CHECKOUT/.venv/bin/pip" install --quiet --editable "$CHECKOUT$1"
    PATH=$CHECKOUT/.venv/bin:$PATH
}
