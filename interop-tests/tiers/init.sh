# shellcheck shell=bash
# The first process of emulated-host's machine: sets it up, runs the command and reports its status.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/machine/programs/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /dev/{pts,shm} /run/{root,disk}
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
modprobe --dirname /machine/kernel --all virtio_blk kvm_amd
python3 -ISc 'import _socket, fcntl; fcntl.ioctl(_socket.socket(), 0x8914, b"lo".ljust(16, b"\0") + b"\1".ljust(24, b"\0"))'

mount --bind / /run/root
mount -t ext4 -o noatime,noinit_itable,discard /dev/vda /run/disk
mkdir -m 1777 /run/disk/{tmp,var}
mount --bind /run/disk/tmp /tmp
mount --bind /run/disk/var /var/tmp
# The disk has just covered these.
while read -r folder; do
    [[ $folder == /tmp/* || $folder == /var/tmp/* ]] || continue
    mkdir -p "$folder"
    mount --bind "/run/root$folder" "$folder"
done </machine/shared

if [[ -e /machine/iommu ]]; then
    modprobe --dirname /machine/kernel --all vfio-pci vfio_iommu_type1
    mkdir /run/disk/lazaret
    mount --bind /run/disk/lazaret /var/lib/lazaret
    # As udev would. The group goes by number, since the shared /etc may have no `kvm`.
    chown 0:36 /dev/kvm
    chmod 660 /dev/kvm
fi

# Pipes stand in between, because a port cannot be opened a second time, as /dev/stderr would be.
ports=(/dev/vport*p{1,2,3,4})
cat "${ports[3]}" >/dev/null &
disown
mkfifo -m 666 /run/{stdout,stderr}
cat /run/stdout >"${ports[0]}" &
readers=($!)
cat /run/stderr >"${ports[1]}" &
readers+=($!)
status=0
bash /machine/command </dev/null >/run/stdout 2>/run/stderr || status=$?

# Whatever the command left running would hold the pipes open.
for process in /proc/[0-9]*; do
    [[ " 1 ${readers[*]} " == *" ${process#/proc/} "* ]] || kill -KILL "${process#/proc/}" 2>/dev/null || true
done
wait "${readers[@]}"
echo "$status" >"${ports[2]}"
echo b >/proc/sysrq-trigger
