// A libcuda.so.1 for machines with no GPU. emulator.py builds it and lists its settings.
//
// Work waits in its stream until someone synchronizes, and streams then take turns in a random order that their events
// allow. So a wait that is missing changes the result. Memory starts as NaN and ends at a page that faults.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string_view>
#include <vector>

#include "threads.h"

namespace {

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_IMAGE = 200 };
enum { INVALID_CONTEXT = 201, NOT_FOUND = 500, ALREADY_PINNED = 712, NOT_PINNED = 713, NOT_SUPPORTED = 801 };
enum { NOT_WHILE_CAPTURING = 900 };
constexpr size_t PAGE = 4096;

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

using Flag = std::shared_ptr<bool>;

struct Operation {
    std::function<void()> work;
    Flag awaited;
};

using Graph = std::vector<Operation>;

struct Stream {
    std::deque<Operation> waiting;
    Graph* captured = nullptr;
};

struct Event {
    Flag reached = std::make_shared<bool>(true);
};

struct Copy3D {
    struct Side {
        size_t x, y, z, level;
        int type;
        char* host;
        char* device;
        void *array, *reserved;
        size_t pitch, height;

        char* row(size_t plane, size_t line) const { return (type == 1 ? host : device) + (plane * height + line) * pitch; }
    } source, target;
    size_t width, height, depth;
};

std::recursive_mutex lock;
std::vector<Stream*> streams;
std::map<char*, size_t> allocated, pinned;
std::mt19937 chance(setting("MOCK_SEED", 0));
const bool is_idle = setting("MOCK_IDLE", 0);
thread_local std::vector<void*> contexts;
long calls;

// Does one operation of any stream that is not held back.
bool step() {
    std::vector<Stream*> ready;
    for (Stream* stream : streams) {
        if (stream->waiting.empty()) continue;
        const Flag& awaited = stream->waiting.front().awaited;
        if (!awaited || *awaited) ready.push_back(stream);
    }
    if (ready.empty()) return false;
    // One stream is mostly preferred for a while, so that it gets far ahead of the others.
    static size_t favourite;
    if (chance() % 8 == 0) favourite = chance();
    Stream* stream = ready[favourite % ready.size()];
    const Operation operation = stream->waiting.front();
    stream->waiting.pop_front();
    if (operation.work) operation.work();
    return true;
}

void run_until(const std::function<bool()>& is_over) {
    while (!is_over()) {
        if (!step()) fputs("the emulated GPU is deadlocked\n", stderr), abort();
    }
}

int enqueue(Stream* stream, Operation operation) {
    if (!stream) return NOT_SUPPORTED;  // the default stream does not wait for those that hpckit makes
    if (stream->captured) {
        stream->captured->push_back(operation);
    } else if (!is_idle) {
        stream->waiting.push_back(operation);
    }
    return 0;
}

bool is_allocated(char* start, size_t size) {
    auto after = allocated.upper_bound(start);
    return after != allocated.begin() && start + size <= std::prev(after)->first + std::prev(after)->second;
}

size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

int missing() { return NOT_SUPPORTED; }

}  // namespace

// Every call that needs a context starts with this.
#define ENTER                                        \
    std::lock_guard<std::recursive_mutex> held(lock); \
    calls++;                                         \
    if (contexts.empty()) return INVALID_CONTEXT

#define API extern "C" __attribute__((visibility("default"))) int

// For the tests.
API mock_calls() { return calls; }
API mock_buffers() { return allocated.size() + pinned.size(); }

API cuInit(unsigned) { return setting("MOCK_INIT", setting("MOCK_DEVICES", 1) ? 0 : NO_DEVICE); }
API cuDriverGetVersion(int* version) { return *version = setting("MOCK_DRIVER", 13000), 0; }
API cuDeviceGetCount(int* count) { return *count = setting("MOCK_DEVICES", 1), 0; }
API cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < setting("MOCK_DEVICES", 1) ? 0 : INVALID_DEVICE; }
API cuDeviceGetName(char* name, int length, int) { return strncpy(name, "Emulated GPU", length), 0; }
API cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, 1 + device, 16), 0; }
API cuDeviceTotalMem(size_t* bytes, int) { return *bytes = setting("MOCK_MEMORY", 80L << 30), 0; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = setting("MOCK_CC", 90);
    const std::map<int, int> known = {{1, 1024}, {16, 2}, {41, 1}, {75, capability / 10}, {76, capability % 10}};
    return *value = known.count(attribute) ? known.at(attribute) : 0, 0;
}

// The GPU that an ordinal stands for, as CUDA_VISIBLE_DEVICES lists them.
static int physical(int device) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int passed = 0; visible && passed < device; passed++)
        if ((visible = strchr(visible, ','))) visible++;
    return visible && *visible ? atoi(visible) : device;
}

API cuDevicePrimaryCtxRetain(void** context, int device) {
    int faulty, code;
    if (getenv("MOCK_RETAIN") && sscanf(getenv("MOCK_RETAIN"), "%d:%d", &faulty, &code) == 2 && faulty == physical(device)) return code;
    return *context = reinterpret_cast<void*>(PAGE + device), 0;
}

API cuDevicePrimaryCtxRelease(int) { return 0; }
API cuDevicePrimaryCtxReset(int) { return 0; }
API cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
API cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
API cuCtxPushCurrent(void* context) { return contexts.push_back(context), 0; }

API cuCtxPopCurrent(void** context) {
    ENTER;
    if (context) *context = contexts.back();
    return contexts.pop_back(), 0;
}

API cuCtxSetCurrent(void* context) {
    if (!contexts.empty()) contexts.pop_back();
    if (context) contexts.push_back(context);
    return 0;
}

API cuCtxGetDevice(int* device) {
    ENTER;
    return *device = reinterpret_cast<size_t>(contexts.back()) - PAGE, 0;
}

API cuCtxSynchronize() {
    ENTER;
    while (step()) continue;
    return 0;
}

API cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = 0, *highest = -5, 0; }

API cuMemGetInfo(size_t* available, size_t* total) {
    ENTER;
    cuDeviceTotalMem(total, 0);
    *available = *total;
    for (auto [_, size] : allocated) *available -= size;
    return 0;
}

API cuMemAlloc(char** pointer, size_t size) {
    ENTER;
    size_t available, total;
    cuMemGetInfo(&available, &total);
    if (!size || size > available) return size ? OUT_OF_MEMORY : INVALID_VALUE;
    const size_t room = rounded(size, PAGE);
    char* pages = static_cast<char*>(mmap(nullptr, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(pages + PAGE, room, PROT_READ | PROT_WRITE);
    if (!is_idle) memset(pages + PAGE, 0xff, room);
    *pointer = pages + PAGE + room - rounded(size, 16);
    return allocated[*pointer] = size, 0;
}

API cuMemFree(char* pointer) {
    ENTER;
    if (!allocated.count(pointer)) return INVALID_VALUE;
    const size_t size = allocated[pointer], room = rounded(size, PAGE);
    munmap(pointer + rounded(size, 16) - room - PAGE, room + 2 * PAGE);
    return allocated.erase(pointer), 0;
}

API cuMemHostRegister(char* pointer, size_t size, unsigned) {
    ENTER;
    if (reinterpret_cast<size_t>(pointer) % PAGE || !size) return INVALID_VALUE;
    return pinned.emplace(pointer, size).second ? 0 : ALREADY_PINNED;
}

API cuMemHostGetDevicePointer(char** device, char* host, unsigned) {
    ENTER;
    return *device = host, pinned.count(host) ? 0 : INVALID_VALUE;
}

API cuMemHostUnregister(char* pointer) {
    ENTER;
    return pinned.erase(pointer) ? 0 : NOT_PINNED;
}

API cuMemsetD8Async(char* target, unsigned char value, size_t size, Stream* stream) {
    ENTER;
    return is_allocated(target, size) ? enqueue(stream, {[=] { memset(target, value, size); }}) : INVALID_VALUE;
}

API cuMemcpyHtoDAsync(char* target, char* source, size_t size, Stream* stream) {
    ENTER;
    return is_allocated(target, size) ? enqueue(stream, {[=] { memcpy(target, source, size); }}) : INVALID_VALUE;
}

API cuMemcpyDtoHAsync(char* target, char* source, size_t size, Stream* stream) {
    ENTER;
    return is_allocated(source, size) ? enqueue(stream, {[=] { memcpy(target, source, size); }}) : INVALID_VALUE;
}

API cuMemcpyDtoDAsync(char* target, char* source, size_t size, Stream* stream) {
    ENTER;
    return is_allocated(source, size) ? cuMemcpyHtoDAsync(target, source, size, stream) : INVALID_VALUE;
}

API cuMemcpy3DAsync(const Copy3D* order, Stream* stream) {
    ENTER;
    const Copy3D copy = *order;
    for (const Copy3D::Side& side : {copy.source, copy.target}) {
        if (side.pitch < copy.width || side.height < copy.height) return INVALID_VALUE;
        const size_t size = side.row(copy.depth - 1, copy.height - 1) + copy.width - side.row(0, 0);
        if (side.type != 1 && !is_allocated(side.row(0, 0), size)) return INVALID_VALUE;
    }
    return enqueue(stream, {[copy] {
        for (size_t plane = 0; plane < copy.depth; plane++) {
            for (size_t line = 0; line < copy.height; line++) memcpy(copy.target.row(plane, line), copy.source.row(plane, line), copy.width);
        }
    }});
}

API cuStreamCreateWithPriority(Stream** stream, unsigned, int) {
    ENTER;
    return streams.push_back(*stream = new Stream), 0;
}

API cuStreamDestroy(Stream* stream) {
    ENTER;
    run_until([=] { return stream->waiting.empty(); });
    std::erase(streams, stream);
    return delete stream, 0;
}

API cuStreamSynchronize(Stream* stream) {
    ENTER;
    if (stream && stream->captured) return NOT_WHILE_CAPTURING;
    run_until([=] { return !stream || stream->waiting.empty(); });
    return setting("MOCK_SYNCHRONIZE", 0);
}

API cuEventCreate(Event** event, unsigned) {
    ENTER;
    return *event = new Event, 0;
}

API cuEventDestroy(Event* event) { return delete event, 0; }

API cuEventRecord(Event* event, Stream* stream) {
    ENTER;
    Flag reached = event->reached = std::make_shared<bool>(is_idle);
    return enqueue(stream, {[reached] { *reached = true; }});
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ENTER;
    return enqueue(stream, {nullptr, event->reached});
}

API cuEventSynchronize(Event* event) {
    ENTER;
    return run_until([=] { return *event->reached; }), 0;
}

API cuStreamBeginCapture(Stream* stream, int) {
    ENTER;
    return stream->captured ? NOT_WHILE_CAPTURING : (stream->captured = new Graph, 0);
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    ENTER;
    return *graph = std::exchange(stream->captured, nullptr), 0;
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return *executable = new Graph(*graph), 0; }
API cuGraphDestroy(Graph* graph) { return delete graph, 0; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }

API cuGraphLaunch(Graph* graph, Stream* stream) {
    ENTER;
    for (const Operation& operation : *graph) enqueue(stream, operation);
    return 0;
}

// The image must be what a real driver takes. The code that runs is the same source, as the C++ compiler built it.
API cuModuleLoadData(void** module, const char* image) {
    ENTER;
    const bool is_cubin = !memcmp(image, "\177ELF", 4);
    if (!is_cubin && !strstr(image, ".target sm_")) return INVALID_IMAGE;
    return *module = &kernels(), 0;
}

API cuModuleGetFunction(Binder** function, void*, const char* name) {
    ENTER;
    return kernels().count(name) ? (*function = &kernels()[name], 0) : NOT_FOUND;
}

API cuLaunchKernel(Binder* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned,
                   Stream* stream, void** arguments, void**) {
    ENTER;
    if (!x || !y || y > 65535 || z != 1 || !threads || threads > 1024) return INVALID_VALUE;
    return enqueue(stream, {[=, thread = (*function)(arguments)] { run_kernel(thread, {x, y, z}, threads, chance() % 2); }});
}

// Enough for numba-cuda to launch a kernel, which does nothing.
API cuLibraryLoadData(const void** library, const void* code, ...) { return *library = code, 0; }
API cuLibraryUnload(void*) { return 0; }
API cuLibraryGetKernel(void** kernel, void* library, const char*) { return *kernel = library, 0; }
API cuKernelGetLibrary(void** library, void* kernel) { return *library = kernel, 0; }
API cuKernelGetFunction(void** function, void* kernel) { return *function = kernel, 0; }
API cuKernelGetAttribute(int* value, int attribute, ...) { return *value = attribute ? 0 : 1024, 0; }
API cuFuncGetAttribute(int* value, int attribute, ...) { return *value = attribute ? 0 : 1024, 0; }
API cuStreamGetCtx(void*, void** context) { return cuCtxGetCurrent(context); }
API cuLaunchKernelEx(...) { return 0; }
API cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_EMULATED", 0; }
API cuGetErrorString(int, const char** text) { return *text = "an emulated error", 0; }

// NVRTC asks for the driver's own cache of compiled code.
API cuGetExportTable(...) { return NOT_SUPPORTED; }

API cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(missing), &self);
    const std::string symbol = std::string_view(name) == "cuGetProcAddress" ? "cuGetProcAddress_v2" : name;
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), symbol.c_str());
    if (!*function) *function = reinterpret_cast<void*>(missing);
    if (status) *status = 0;
    return 0;
}
