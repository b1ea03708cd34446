#!/usr/bin/env bash
# Installs aenv for real use. It is safe to run again, which upgrades.
set -euo pipefail
# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

usage="usage: scripts/install.sh [--prefix DIR] [--client-only] [--uninstall]

  --prefix DIR    where to install: /usr/local for root, else ~/.local
  --client-only   only the command line and the Python API, for a remote server
  --uninstall     remove what was installed; sandboxes, snapshots and system packages stay"

prefix=$([ "$(id -u)" = 0 ] && echo /usr/local || echo "$HOME/.local")
with_host=$([ "$(uname -s)" = Linux ] && echo yes || echo no)
uninstall=no
while [ $# != 0 ]; do
    case $1 in
    --prefix) prefix=${2:?--prefix needs a folder} && shift ;;
    --prefix=*) prefix=${1#*=} ;;
    --client-only) with_host=no ;;
    --uninstall) uninstall=yes ;;
    -h | --help) echo "$usage" && exit ;;
    *) echo "$usage" >&2 && exit 2 ;;
    esac
    shift
done
[[ $prefix = /* ]] || prefix=$PWD/$prefix
environment=$prefix/lib/aenv
bash_completion=$prefix/share/bash-completion/completions/aenv
zsh_completion=$prefix/share/zsh/site-functions/_aenv
fish_completion=$prefix/share/fish/vendor_completions.d/aenv.fish
manual=$prefix/share/man/man1

# A node must not have its code replaced under it. Stopping it pauses its sandboxes, and loses none.
if [ "$with_host" = yes ] && [ -x "$environment/bin/aenv" ]; then
    AENV_URL='' "$environment/bin/aenv" daemon stop || say "Could not stop this user's node"
fi
rm -f "$manual"/aenv.1 "$manual"/aenv-*.1

if [ "$uninstall" = yes ]; then
    rm -rf "$environment"
    rm -f "$prefix/bin/aenv" "$bash_completion" "$zsh_completion" "$fish_completion"
    say "Removed aenv from $prefix"
    exit
fi

[ "$with_host" = no ] || install_packages "${HOST_PACKAGES[@]}"
umask 022
make_environment "$environment"
say "Installing aenv into $environment"
"$environment/bin/pip" install --quiet "$CHECKOUT"

mkdir -p "$prefix/bin" "$manual" "${bash_completion%/*}" "${zsh_completion%/*}" "${fish_completion%/*}"
ln -sf "$environment/bin/aenv" "$prefix/bin/aenv"
cp "$CHECKOUT"/man/*.1 "$manual/"
cp "$CHECKOUT/completions/aenv.bash" "$bash_completion"
cp "$CHECKOUT/completions/_aenv" "$zsh_completion"
cp "$CHECKOUT/completions/aenv.fish" "$fish_completion"

if [ "$with_host" = yes ]; then
    say "Getting the guest kernel, and Firecracker where KVM works"
    # Downloaded into the installation, so that its other users need no copies of their own.
    rm -rf "$environment/share/aenv"
    XDG_CACHE_HOME=$environment/share "$environment/bin/aenv" doctor --fix
    find "$environment/share/aenv" -mindepth 1 -maxdepth 1 ! -name kernel ! -name 'firecracker-*' -exec rm -rf {} +
fi
[[ :$PATH: = *:$prefix/bin:* ]] || say "Add $prefix/bin to your PATH"
say "Installed. For a shell in a sandbox: aenv start"
