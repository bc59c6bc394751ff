#!/bin/bash
# A guest's first process. NUMBER and KERNEL come from the kernel's command line.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 SLURM_CONF=/shared/slurm.conf

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
mkdir -p /dev/shm /lib/modules
for directory in /dev/shm /run; do mount -t tmpfs tmpfs "$directory"; done
mount --bind "$KERNEL/lib/modules" /lib/modules

hostname "n$NUMBER"
rm -f /etc/hosts /etc/resolv.conf
printf '%s\n' '127.0.0.1 localhost' '10.77.0.1 n1' '10.77.0.2 n2' >/etc/hosts
printf '%s: files\n' passwd group hosts >/etc/nsswitch.conf
echo 'owner:x:61001:61001::/shared:/bin/bash' >>/etc/passwd
echo 'owner:x:61001:' >>/etc/group

modprobe -a virtio_net crc32_generic rdma_rxe ib_uverbs rdma_ucm
ip link set lo up
ip address add "10.77.0.$NUMBER/24" dev eth0
ip link set eth0 mtu 4200 up # room for RoCE's largest payload
rdma link add rxe0 type rxe netdev eth0
chmod a+rw /dev/infiniband/*

mkdir /run/munge /run/slurm
install -m 600 /shared/munge.key /run/munge/key
munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
for index in 0 1; do mknod -m 666 "/dev/nvidia$index" c 195 "$index"; done
echo 'Name=gpu File=/dev/nvidia[0-1]' >/shared/gres.conf
if [ -e /shared/centre.sh ]; then bash /shared/centre.sh; fi
if [ "$NUMBER" = 1 ]; then slurmctld; else until [ -e /shared/up-n1 ]; do sleep 0.5; done; fi
# UCXX's idle thread wakes every millisecond, which would take most of an emulated CPU. Jobs inherit this slack.
echo 20000000 >/proc/self/timerslack_ns
echo 1 >/proc/sys/kernel/sched_autogroup_enabled # The command then gets as much of the CPU as all of Dask.
prlimit --memlock=unlimited slurmd # jobs inherit this limit

cd /shared
exec 3</dev/ttyS1
stty -echo <&3
touch "up-n$NUMBER"
while read -r order <&3; do
    status=0
    bash -e "$order" >"$order.out" 2>&1 </dev/null 3<&- || status=$?
    echo "$status" >"$order.status"
done
