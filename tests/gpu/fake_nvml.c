/* A stand-in libnvidia-ml.so.1, for the real bindings to load. Each call reads the driver's state
   afresh from a file that fake_card.py writes:

     driver  <init error> <query error> <delay in ms> <newest version of the process calls>
     device  <parent or -1> <MIG mode> <open error> <memory error> <list error>
             <total> <reserved> <used> <uuid> <name>
     process <device> <C, G or M> <pid> <bytes, or -1 for unknown>

   A handle is a device's place in the file, counted from 1. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    FUNCTION_NOT_FOUND = 13,
};
enum { MAX_DEVICES = 16, MAX_PROCESSES = 128, MIG_PLACES = 7, NAP_MS = 2 };

typedef unsigned long long bytes;
typedef uintptr_t handle;

struct memory_v1 { bytes total, free, used; };
struct memory_v2 { unsigned version; bytes total, reserved, free, used; };
struct process_info { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; };

struct device {
    int parent, mig_mode, open_error, memory_error, list_error;
    bytes total, reserved, used;
    char uuid[80], name[80];
};
struct process { int device; char kind; unsigned pid; long long used; };
struct state {
    int init_error, query_error, delay_ms, version, device_count, process_count;
    struct device devices[MAX_DEVICES];
    struct process processes[MAX_PROCESSES];
};

static char state_path[4096];

void fake_use_state(const char *path) { snprintf(state_path, sizeof state_path, "%s", path); }

/* Once, because getenv is not safe while another thread changes the environment. */
__attribute__((constructor)) static void use_state_from_environment(void) {
    const char *path = getenv("FAKE_CARD_STATE");
    if (path) fake_use_state(path);
}

static struct state current(void) {
    struct state s = {.init_error = DRIVER_NOT_LOADED, .query_error = DRIVER_NOT_LOADED};
    FILE *file = fopen(state_path, "r");
    if (!file) return s;
    for (char line[512]; fgets(line, sizeof line, file);) {
        struct device d;
        struct process p;
        sscanf(line, "driver %d %d %d %d", &s.init_error, &s.query_error, &s.delay_ms, &s.version);
        if (sscanf(line, "device %d %d %d %d %d %llu %llu %llu %79s %79[^\n]", &d.parent,
                   &d.mig_mode, &d.open_error, &d.memory_error, &d.list_error, &d.total,
                   &d.reserved, &d.used, d.uuid, d.name) == 10 && s.device_count < MAX_DEVICES)
            s.devices[s.device_count++] = d;
        if (sscanf(line, "process %d %c %u %lld", &p.device, &p.kind, &p.pid, &p.used) == 4 &&
            s.process_count < MAX_PROCESSES)
            s.processes[s.process_count++] = p;
    }
    fclose(file);
    return s;
}

/* The state after the delay. Lowering the delay lets go of a call that is waiting. */
static struct state after_delay(void) {
    struct state s = current();
    if (!s.delay_ms) return s;
    char marker[sizeof state_path + 8];
    snprintf(marker, sizeof marker, "%s.blocked", state_path);
    FILE *file = fopen(marker, "w");
    if (file) fclose(file);
    for (int waited = 0; waited < s.delay_ms; waited += NAP_MS) {
        usleep(NAP_MS * 1000);
        s = current();
    }
    unlink(marker);
    return s;
}

static handle nth_child(const struct state *s, int parent, unsigned n) {
    for (int i = 0; i < s->device_count; i++)
        if (s->devices[i].parent == parent && n-- == 0) return i + 1;
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return current().init_error; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "an error of the stand-in driver"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    struct state s = current();
    for (*count = 0; nth_child(&s, -1, *count);) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    struct state s = current();
    *out = nth_child(&s, -1, index);
    return *out ? s.devices[*out - 1].open_error : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(handle h, char *out, unsigned size) {
    struct state s = current();
    snprintf(out, size, "%s", s.devices[h - 1].uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(handle h, char *out, unsigned size) {
    struct state s = current();
    snprintf(out, size, "%s", s.devices[h - 1].name);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(handle h, unsigned *now, unsigned *pending) {
    *now = *pending = current().devices[h - 1].mig_mode;
    return *now ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *count) {
    *count = MIG_PLACES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned index, handle *out) {
    struct state s = current();
    *out = nth_child(&s, h - 1, index);
    return *out ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(handle h, unsigned *id) {
    *id = h - 1 - current().devices[h - 1].parent;
    return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(handle h, unsigned *id) {
    *id = 0;
    return SUCCESS;
}

static int read_memory(handle h, struct memory_v2 *out) {
    struct state s = after_delay();
    struct device d = s.devices[h - 1];
    out->total = d.total;
    out->reserved = d.reserved;
    out->used = d.used;
    out->free = d.total - d.reserved - d.used;
    return s.query_error ? s.query_error : d.memory_error;
}

int nvmlDeviceGetMemoryInfo_v2(handle h, struct memory_v2 *out) {
    return current().version < 3 ? FUNCTION_NOT_FOUND : read_memory(h, out);
}

int nvmlDeviceGetMemoryInfo(handle h, struct memory_v1 *out) {
    struct memory_v2 m;
    int result = read_memory(h, &m);
    *out = (struct memory_v1){m.total, m.free, m.used + m.reserved};
    return result;
}

static int list(char kind, int version, handle h, unsigned *count, struct process_info *out) {
    struct state s = current();
    if (version > s.version) return FUNCTION_NOT_FOUND;
    if (s.query_error) return s.query_error;
    if (s.devices[h - 1].list_error) return s.devices[h - 1].list_error;
    unsigned room = *count;
    *count = 0;
    for (struct process *p = s.processes; p < s.processes + s.process_count; p++) {
        if (p->device != (int)h - 1 || p->kind != kind) continue;
        if (*count < room) out[*count] = (struct process_info){p->pid, p->used, -1, -1};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define PROCESS_CALL(name, kind, version)                                         \
    int nvmlDeviceGet##name##RunningProcesses_v##version(handle h, unsigned *count, \
                                                         struct process_info *out) { \
        return list(kind, version, h, count, out);                                \
    }
PROCESS_CALL(Compute, 'C', 2)
PROCESS_CALL(Compute, 'C', 3)
PROCESS_CALL(Graphics, 'G', 2)
PROCESS_CALL(Graphics, 'G', 3)
PROCESS_CALL(MPSCompute, 'M', 2)
PROCESS_CALL(MPSCompute, 'M', 3)
