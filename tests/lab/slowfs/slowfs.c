/* slowfs DIRECTORY SERVER ROUND_TRIP SERVICE
 *
 * Mounts a model of a network file system's client over DIRECTORY. What the kernel has not cached takes SERVICE
 * microseconds at a server, which works for one client at a time, and ROUND_TRIP microseconds on the wire.
 * Mounts that name the same SERVER file share the server. Each mount counts its requests in SERVER.HOSTNAME.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum kind { METADATA, DATA, KINDS };
static const long SECOND = 1000000000;
static const double CLIENT_REMEMBERS = 60; /* seconds, as NFS does at most */
static atomic_long *busy_until, *requests;
static long round_trip, service;

static void request(enum kind kind) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    long arrival = clock.tv_sec * SECOND + clock.tv_nsec, seen = *busy_until;
    while (seen < arrival && !atomic_compare_exchange_weak(busy_until, &seen, arrival)) continue;
    long answer = atomic_fetch_add(busy_until, service) + service + round_trip;
    requests[kind]++;
    clock.tv_sec = answer / SECOND;
    clock.tv_nsec = answer % SECOND;
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &clock, NULL)) continue;
}

/* Paths are taken from the directory under the mount, which `covered` holds open. */
static int covered;
#define AT(path) covered, (path)[1] ? (path) + 1 : "."

static int outcome(long result) { return result == -1 ? -errno : result; }

static int on_getattr(const char *path, struct stat *found, struct fuse_file_info *handle) {
    request(METADATA);
    return outcome(handle ? fstat(handle->fh, found) : fstatat(AT(path), found, AT_SYMLINK_NOFOLLOW));
}

static int on_readlink(const char *path, char *target, size_t room) {
    request(METADATA);
    int length = outcome(readlinkat(AT(path), target, room - 1));
    if (length >= 0) target[length] = '\0';
    return length < 0 ? length : 0;
}

static int on_readdir(const char *path, void *listing, fuse_fill_dir_t fill, off_t from, struct fuse_file_info *handle,
                      enum fuse_readdir_flags flags) {
    request(METADATA);
    struct dirent **names;
    int count = outcome(scandirat(AT(path), &names, NULL, NULL));
    if (count < 0) return count;
    for (int i = 0; i < count; i++) {
        struct stat kind = {.st_ino = names[i]->d_ino, .st_mode = DTTOIF(names[i]->d_type)};
        fill(listing, names[i]->d_name, &kind, 0, 0);
        free(names[i]);
    }
    free(names);
    return 0;
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *handle) {
    request(METADATA);
    int descriptor = outcome(openat(AT(path), handle->flags, mode));
    if (descriptor < 0) return descriptor;
    handle->fh = descriptor;
    struct fuse_context *caller = fuse_get_context();
    return handle->flags & O_CREAT ? outcome(fchown(descriptor, caller->uid, caller->gid)) : 0;
}

static int on_open(const char *path, struct fuse_file_info *handle) { return on_create(path, 0, handle); }

static int on_read(const char *path, char *bytes, size_t count, off_t from, struct fuse_file_info *handle) {
    request(DATA);
    return outcome(pread(handle->fh, bytes, count, from));
}

static int on_write(const char *path, const char *bytes, size_t count, off_t from, struct fuse_file_info *handle) {
    request(DATA);
    return outcome(pwrite(handle->fh, bytes, count, from));
}

static int on_rename(const char *from, const char *to, unsigned flags) {
    request(METADATA);
    return outcome(renameat2(AT(from), AT(to), flags));
}

static int on_unlink(const char *path) {
    request(METADATA);
    return outcome(unlinkat(AT(path), 0));
}

static int on_statfs(const char *path, struct statvfs *found) { return outcome(fstatvfs(covered, found)); }

static int on_release(const char *path, struct fuse_file_info *handle) { return close(handle->fh); }

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->attr_timeout = CLIENT_REMEMBERS;
    config->entry_timeout = CLIENT_REMEMBERS;
    config->negative_timeout = CLIENT_REMEMBERS;
    config->kernel_cache = 1;
    config->use_ino = 1;
    return NULL;
}

static atomic_long *shared_numbers(const char *path) {
    size_t size = KINDS * sizeof(atomic_long);
    int file = open(path, O_CREAT | O_RDWR, 0644);
    void *numbers = ftruncate(file, size) ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (numbers == MAP_FAILED) {
        perror(path);
        exit(1);
    }
    return numbers;
}

int main(int count, char **words) {
    if (count != 5 || (covered = open(words[1], O_DIRECTORY)) < 0) {
        fputs("usage: slowfs DIRECTORY SERVER ROUND_TRIP SERVICE\n", stderr);
        return 2;
    }
    char host[HOST_NAME_MAX + 1], counts[PATH_MAX];
    gethostname(host, sizeof host);
    snprintf(counts, sizeof counts, "%s.%s", words[2], host);
    busy_until = shared_numbers(words[2]);
    requests = shared_numbers(counts);
    round_trip = 1000 * atol(words[3]);
    service = 1000 * atol(words[4]);
    prctl(PR_SET_TIMERSLACK, 1); /* or each wait would be 50 microseconds longer */
    static const struct fuse_operations handlers = {
        .init = on_init,     .getattr = on_getattr, .readlink = on_readlink, .readdir = on_readdir,
        .create = on_create, .open = on_open,       .read = on_read,         .write = on_write,
        .rename = on_rename, .unlink = on_unlink,   .statfs = on_statfs,     .release = on_release,
    };
    char *options[] = {"slowfs", words[1], "-oallow_other,default_permissions,subtype=slowfs", NULL};
    return fuse_main(3, options, &handlers, NULL);
}
