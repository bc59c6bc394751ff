#!/bin/bash
# Gives a guest version 2 cgroups and a home on NFS. boot.sh runs it before Slurm starts.
set -e

# Slurm expects the tree that systemd makes. The first process moves into it, and slurmd later starts from there.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /sys/fs/cgroup/system.slice/slurmd.service
# Slurm 22.05 overlooks the memory controller if it is the last in the list, so pids follows it.
for group in /sys/fs/cgroup{,/system.slice}; do echo +cpuset +cpu +memory +pids >"$group/cgroup.subtree_control"; done

if [ "$NUMBER" = 1 ]; then
    modprobe -a virtio_blk crc32c_generic ext4 nfsd
    mkfs.ext4 -q /dev/vda
    mkdir -p /export /var/lib/nfs/v4recovery
    mount /dev/vda /export
    install -d -m 700 -o owner -g owner /export/owner
    mount -t nfsd nfsd /proc/fs/nfsd
    touch /var/lib/nfs/{etab,rmtab}
    echo '/export 10.77.0.0/24(rw,sync,root_squash,no_subtree_check,fsid=0)' >/etc/exports
    server() { LD_LIBRARY_PATH=$KERNEL/../nfs/usr/lib/x86_64-linux-gnu "$KERNEL/../nfs/usr/sbin/$1" "${@:2}"; }
    server exportfs -r
    server rpc.mountd --no-nfs-version 3
    server rpc.nfsd --no-nfs-version 3 --grace-time 10 4
else
    until [ -e /shared/up-n1 ]; do sleep 0.5; done
fi
modprobe nfsv4
mkdir -p /nfs
mount --internal-only -t nfs4 -o "vers=4.2,addr=10.77.0.1,clientaddr=10.77.0.$NUMBER" n1:/ /nfs
sed -i '/^owner:/s|/shared|/nfs/owner|' /etc/passwd

# The import cache takes only packages that it sees to be on a shared file system, which the root's overlay hides.
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose python "$(readlink /shared/python)"

echo 1 >/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs
