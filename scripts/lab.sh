#!/usr/bin/env bash
# Run a command, by default the test suite, on an emulated host that has a working KVM and ublk.
# It is for machines that have neither. See "The lab" in CONTRIBUTING.md.
set -euo pipefail

usage() {
    cat <<'END'
usage: scripts/lab.sh [--firecracker FILE] [--cpus N] [--memory MiB] [--timeout SECONDS] [--disk IMAGE]
                      [--] [COMMAND...]

The command runs as root in this folder, with PATH and every AENV_* variable. It sees this machine's
files, but what it writes is thrown away. $TMPDIR is on ext4. There is no network device.
IMAGE is an ext4 image that is mounted on /mnt, and keeps what is written to it.
FILE defaults to $AENV_FIRECRACKER; a jailer beside it is used too. `python` must be able to import aenv.
The exit status is the command's, or 125 where the lab itself failed.
END
}

die() {
    echo "lab: $1" >&2
    exit 125
}

firecracker=${AENV_FIRECRACKER:-} cpus=1 memory=4096 timeout=7200 disk=
while (($#)); do
    case $1 in
        --firecracker | --cpus | --memory | --timeout | --disk)
            (($# > 1)) || die "$1 needs a value"
            [[ $1 == --firecracker || $1 == --disk || $2 =~ ^[1-9][0-9]*$ ]] || die "$1 takes a whole number, not '$2'"
            printf -v "${1#--}" %s "$2"
            shift 2
            ;;
        -h | --help) usage && exit ;;
        --) shift && break ;;
        -*) die "unknown option $1; see --help" ;;
        *) break ;;
    esac
done
(($#)) || set -- pytest

here=$(dirname "$(realpath "$0")")
((EUID == 0)) || die "run it as root, which virtiofsd needs"
virtiofsd=$(PATH=$PATH:/usr/lib/qemu:/usr/libexec command -v virtiofsd) || die "virtiofsd is not installed"
for tool in python qemu-system-x86_64 busybox cpio mke2fs; do
    command -v $tool >/dev/null || die "$tool is not installed"
done
! ldd "$(command -v busybox)" &>/dev/null || die "busybox is not static: install busybox-static"
[[ ! $disk || -f $disk ]] || die "$disk is not a file"
if [[ $firecracker ]]; then
    [[ -f $firecracker && -x $firecracker ]] || die "$firecracker is not a program"
    AENV_FIRECRACKER=$(realpath "$firecracker")
    export AENV_FIRECRACKER AENV_VMM=${AENV_VMM:-firecracker}
fi

work=$(mktemp -d -t aenv-lab.XXXXXX)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf --one-file-system "$work"' EXIT
trap 'exit 130' INT TERM HUP

# Compiling and unpacking are many times faster out here.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/aenv
export PYTHONPYCACHEPREFIX=$cache/lab/bytecode
unset PYTHONDONTWRITEBYTECODE
python "$here/lab/prepare.py" "$work" || die "cannot prepare the kernel"
if [[ $1 == pytest ]]; then "$@" --collect-only &>/dev/null || true; fi

mkdir "$work/initramfs" "$work/root"
cp "$(command -v busybox)" "$here/lab/init" "$work"/overlay.ko "$work"/virtio_blk.ko "$work/initramfs"
cp -P "$work/modules" "$work/initramfs"
{
    for name in PATH HOME LANG XDG_CACHE_HOME PYTHONPATH PYTHONPYCACHEPREFIX "${!AENV_@}"; do
        if [[ -v $name ]]; then printf 'export %s=%q\n' "$name" "${!name}"; fi
    done
    printf 'export TMPDIR=/scratch/tmp AENV_LAB=1\ncd %q && exec' "$PWD"
    printf ' %q' "$@"
} >"$work/initramfs/command"
(cd "$work/initramfs" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
truncate -s 64G "$work/scratch"
mke2fs -q -t ext4 -O ^has_journal,^resize_inode -E lazy_itable_init=1,nodiscard "$work/scratch"

unshare --mount "$here/lab/share" "$virtiofsd" "$work" "$PWD" "$cache" "$(command -v python)" \
    "${firecracker:-/}" &>"$work/share.log" &
for _ in {1..200}; do [[ -S $work/share.sock ]] || sleep 0.05; done
[[ -S $work/share.sock ]] || die "virtiofsd did not start: $(tail -n 1 "$work/share.log")"

ports=()
for port in stdout:/dev/fd/3 stderr:/dev/fd/4 "status:$work/status"; do
    ports+=(-chardev "file,id=${port%%:*},path=${port#*:},append=on")
    ports+=(-device "virtserialport,chardev=${port%%:*},nr=$((${#ports[@]} / 4 + 1))")
done
# Calibrating an emulated clock hangs some boots. BogoMIPS is twice the time stamp counter's rate.
khz=$(awk '/^bogomips/ { printf "%d", $3 * 500; exit }' /proc/cpuinfo)
arguments="console=ttyS0 quiet panic=-1 mitigations=off tsc_early_khz=$khz tsc=reliable no_timer_check nowatchdog"
# QEMU before 8.0 emulates CMPXCHG16B wrongly, which now and then panics a kernel that uses it.
arguments+=" clearcpuid=141"
timeout "$timeout" qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot -nic none \
    -machine q35,memory-backend=ram -accel tcg -cpu max -smp "$cpus" -m "$memory" \
    -object "memory-backend-memfd,id=ram,size=${memory}M,share=on" \
    -kernel "$work/vmlinux" -initrd "$work/initramfs.cpio" -append "$arguments" \
    -chardev "socket,id=share,path=$work/share.sock" -device vhost-user-fs-pci,chardev=share,tag=outer \
    -drive "file=$work/scratch,format=raw,if=virtio,cache=unsafe,discard=unmap" \
    ${disk:+-drive "file=${disk//,/,,},format=raw,if=virtio,cache=unsafe"} \
    -device virtio-rng-pci -device virtio-serial-pci "${ports[@]}" -serial "file:$work/console.log" \
    </dev/null 3> >(cat) 4> >(cat >&2) &>"$work/qemu.log" &
wait $! || true
if [[ ! -s $work/status ]]; then
    tail -n 20 "$work"/{share,qemu,console}.log >&2 || true
    die "the emulated host ended, or passed $timeout s, before the command did"
fi
exit "$(head -n 1 "$work/status")"
