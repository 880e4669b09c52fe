// What CUDA C++ has built in, so that the kernels' own source compiles for a CPU.
// Each thread of a block is a coroutine, and a barrier passes control to the next one.
#pragma once
#include <math.h>

#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();

// A GPU faults on a vector that is not aligned, and so does this build.
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }

// Copies a launch's arguments, and gives what each thread runs.
using Binder = std::function<std::function<void()>(void**)>;
std::map<std::string, Binder>& kernels();

template <typename Value>
Value argument(void* bytes) {
    Value value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename... Arguments, size_t... Places>
Binder binder(void (*kernel)(Arguments...), std::index_sequence<Places...>) {
    return [kernel](void** given) -> std::function<void()> {
        std::tuple<Arguments...> values{argument<Arguments>(given[Places])...};
        return [kernel, values] { std::apply(kernel, values); };
    };
}

template <typename... Arguments>
bool offer(const char* name, void (*kernel)(Arguments...)) {
    kernels()[name] = binder(kernel, std::index_sequence_for<Arguments...>{});
    return true;
}
