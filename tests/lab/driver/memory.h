/* What the two libraries share: a GPU's memory is a set of memfds, named after the GPU.
 * It is in use for as long as any process on the host holds the file, as a real allocation is while a peer maps it.
 */
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define GPU_MEMORY (16UL << 30)
#define MEMFD_NAME "stand-in-gpu-%d"
enum { MOST_BLOCKS = 4096 };

static size_t memory_in_use(int gpu) {
    char wanted[64];
    int length = snprintf(wanted, sizeof wanted, "/memfd:" MEMFD_NAME " ", gpu);
    ino_t counted[MOST_BLOCKS];
    size_t count = 0, bytes = 0;
    glob_t files;
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &files)) return 0;
    for (size_t i = 0; i < files.gl_pathc && count < MOST_BLOCKS; i++) {
        char target[64];
        struct stat file;
        if (readlink(files.gl_pathv[i], target, sizeof target) < length || strncmp(target, wanted, length)) continue;
        if (stat(files.gl_pathv[i], &file)) continue;
        size_t seen = 0;
        while (seen < count && counted[seen] != file.st_ino) seen++;
        if (seen < count) continue;
        counted[count++] = file.st_ino;
        bytes += file.st_size;
    }
    globfree(&files);
    return bytes;
}
