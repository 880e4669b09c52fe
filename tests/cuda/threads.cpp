// Runs a kernel's blocks on the CPU, one after another.
#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <vector>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

Index threadIdx, blockIdx, blockDim, gridDim;

std::map<std::string, Binder>& kernels() {
    static std::map<std::string, Binder> known;
    return known;
}

namespace {

// ucontext only starts a coroutine. A long jump switches between them without a system call.
struct Thread {
    std::vector<char> stack = std::vector<char>(1 << 16);
    jmp_buf place;
    bool is_started = false, is_done = false;
};

std::vector<Thread> threads(1024);
jmp_buf scheduler;
const std::function<void()>* body;

void serve() {
    while (true) {
        (*body)();
        threads[threadIdx.x].is_done = true;
        __syncthreads();
    }
}

void resume(unsigned number) {
    threadIdx = {number, 0, 0};
    if (_setjmp(scheduler)) return;
    Thread& thread = threads[threadIdx.x];
    if (thread.is_started) _longjmp(thread.place, 1);
    thread.is_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// Threads run as far ahead of each other as the barriers allow, so a barrier that is missing changes the result.
void run_block(bool backwards) {
    const unsigned count = blockDim.x;
    for (unsigned number = 0; number < count; number++) threads[number].is_done = false;
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        for (unsigned turn = 0; turn < count; turn++) {
            const unsigned number = backwards ? count - 1 - turn : turn;
            if (!threads[number].is_done) resume(number);
            is_busy |= !threads[number].is_done;
        }
    }
}

}  // namespace

void __syncthreads() {
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void run_kernel(const std::function<void()>& thread, Index grid, unsigned block, bool backwards) {
#ifdef __x86_64__
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);  // as --ftz
#endif
    body = &thread, gridDim = grid, blockDim = {block, 1, 1};
    const unsigned count = grid.x * grid.y;
    for (unsigned turn = 0; turn < count; turn++) {
        const unsigned number = backwards ? count - 1 - turn : turn;
        blockIdx = {number % grid.x, number / grid.x, 0};
        run_block(backwards);
    }
#ifdef __x86_64__
    _mm_setcsr(mode);
#endif
}
