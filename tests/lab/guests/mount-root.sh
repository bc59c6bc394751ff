#!/busybox sh
# shellcheck shell=dash
# The initrd's init: the host's root, read-only, under a layer in memory that takes the guest's writes.
set -e
/busybox mkdir -p /bin /proc /host /layer /root
/busybox --install -s /bin
mount -t proc proc /proc
for module in /modules/*.ko; do insmod "$module"; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs -o mode=755 tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work overlay /root
mkdir -p /root/shared
mount -t 9p -o "$options" shared /root/shared
exec switch_root /root /bin/bash /shared/boot.sh
