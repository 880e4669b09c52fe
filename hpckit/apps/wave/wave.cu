// The wave solver's kernels. launches.py declares the constants in capitals, and fills the structs.
// A time level is in patch.py's layout. Its rows start on 16 bytes, so cells move in quads of four along x.

struct Layout {
    long long origin, plane, pitch, width;
};

// The cells of one block of threads: planes from top to bottom, rows from front to back, and columns from left on.
struct Tile {
    int top, bottom, front, back, left;
};

// What a thread reads from memory for one plane.
struct Inputs {
    float4 lowest, halo, before, courant;
};

__device__ __forceinline__ float4 quad(const float* cells) { return *reinterpret_cast<const float4*>(cells); }

__device__ __forceinline__ float lane(const float4& cells, int k) {
    return k == 0 ? cells.x : k == 1 ? cells.y : k == 2 ? cells.z : cells.w;
}

// One of the twelve cells of three quads that lie side by side; 0 is the first of the middle one.
__device__ __forceinline__ float along_x(const float4& left, const float4& own, const float4& right, int k) {
    return k < 0 ? lane(left, k + 4) : k < 4 ? lane(own, k) : lane(right, k - 4);
}

// Each thread walks down z with a column of nine quads in registers. The present plane lies in shared memory, with its
// halo, for the neighbours along y and x. The next plane's loads are under way while this one is computed.
// A section has one row, and nothing varies along y.
template <int ROWS>
__device__ __forceinline__ void step_tile(
    Tile tile, Layout layout, const float* __restrict__ now, float* __restrict__ next,
    const float* __restrict__ courant, const float* __restrict__ damp_z, const float* __restrict__ damp_y,
    const float* __restrict__ damp_x) {
    constexpr int QUADS = THREADS / ROWS, MARGIN = ROWS == 1 ? 0 : REACH;
    // Two planes take turns, so that one barrier a plane is enough.
    __shared__ float4 planes[2][ROWS + 2 * MARGIN][QUADS + 2];
    const int thread = threadIdx.x, row = MARGIN + thread / QUADS, place = 1 + thread % QUADS;
    const int x = tile.left + 4 * (place - 1), y = tile.front + row - MARGIN;
    const bool reads = x < layout.width && y < tile.back + MARGIN, writes = reads && y < tile.back;

    // The first threads also fetch a quad of the halo: the rows in front and behind, then the ends of the rows.
    const int end = thread - 2 * MARGIN * QUADS;
    const bool has_halo = end < 2 * ROWS;
    int halo_row = thread / QUADS, halo_place = place;
    if (end >= 0) {
        halo_row = MARGIN + end / 2;
        halo_place = end % 2 * (QUADS + 1);
    } else if (halo_row >= MARGIN) {
        halo_row += ROWS;
    }
    const int halo_x = tile.left + 4 * (halo_place - 1), halo_y = tile.front + halo_row - MARGIN;
    const bool reads_halo = has_halo && halo_x >= 0 && halo_x < layout.width && halo_y < tile.back + MARGIN;
    const int to_halo = (halo_y - y) * int(layout.pitch) + halo_x - x;

    const float4 zero = make_float4(0, 0, 0, 0);
    auto fetch = [&](long long at) {
        Inputs inputs = {zero, zero, zero, zero};
        if (reads) inputs.lowest = quad(now + at + REACH * layout.plane);
        if (reads_halo) inputs.halo = quad(now + at + to_halo);
        if (writes) inputs.before = quad(next + at), inputs.courant = quad(courant + at);
        return inputs;
    };

    long long at = layout.origin + tile.top * layout.plane + y * layout.pitch + x;
    float4 column[2 * REACH + 1];
#pragma unroll
    for (int k = 1; k <= 2 * REACH; k++) column[k] = reads ? quad(now + at + (k - 1 - REACH) * layout.plane) : zero;
    const float damping_y = writes ? damp_y[y] : 0;
    const float4 damping_x = writes ? quad(damp_x + x) : zero;
    Inputs ahead = fetch(at);

    for (int z = tile.top; z < tile.bottom; z++, at += layout.plane) {
#pragma unroll
        for (int k = 0; k < 2 * REACH; k++) column[k] = column[k + 1];
        column[2 * REACH] = ahead.lowest;
        const float4 own = column[REACH], before = ahead.before, medium = ahead.courant;
        auto& plane = planes[z & 1];
        plane[row][place] = own;
        if (has_halo) plane[halo_row][halo_place] = ahead.halo;
        if (z + 1 < tile.bottom) ahead = fetch(at + layout.plane);
        const float damping_zy = damp_z[z] * damping_y;
        __syncthreads();
        if (!writes) continue;

        // The sums are those of stencil.py, in its order.
        const float4 left = plane[row][place - 1], right = plane[row][place + 1];
        float near[4], far[4], result[4];
#pragma unroll
        for (int distance = 1; distance <= REACH; distance++) {
            const float4 front = MARGIN ? plane[row - distance][place] : own;
            const float4 back = MARGIN ? plane[row + distance][place] : own;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                const float in_row = along_x(left, own, right, k - distance) + along_x(left, own, right, k + distance);
                const float ring = in_row + (lane(front, k) + lane(back, k));
                const float sum = ring + (lane(column[REACH - distance], k) + lane(column[REACH + distance], k));
                if (distance == 1) near[k] = fmaf(W1, sum, CENTRE * lane(own, k));
                if (distance == 2) near[k] = fmaf(W2, sum, near[k]);
                if (distance == 3) far[k] = W3 * sum;
                if (distance == 4) far[k] = fmaf(W4, sum, far[k]);
            }
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const float damping = damping_zy * lane(damping_x, k), twice = lane(own, k) + lane(own, k);
            result[k] = damping * fmaf(lane(medium, k), near[k] + far[k], twice - damping * lane(before, k));
        }
        *reinterpret_cast<float4*>(next + at) = make_float4(result[0], result[1], result[2], result[3]);
    }
}

// `next` holds the level before `now`, and is overwritten with the one after.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) step_volume(
    const Tile* tiles, Layout layout, const float* now, float* next, const float* courant, const float* damp_z,
    const float* damp_y, const float* damp_x) {
    step_tile<TILE_ROWS>(tiles[blockIdx.x], layout, now, next, courant, damp_z, damp_y, damp_x);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) step_section(
    const Tile* tiles, Layout layout, const float* now, float* next, const float* courant, const float* damp_z,
    const float* damp_y, const float* damp_x) {
    step_tile<1>(tiles[blockIdx.x], layout, now, next, courant, damp_z, damp_y, damp_x);
}

// A cell with a source, a receiver or both. `source` and `receiver` are -1 where there is none.
struct Point {
    long long number, cell, source, receiver;
};

// After a step. Each point counts its own visits in `steps`, so the arguments never change and a graph can hold them.
extern "C" __global__ void visit_points(
    const Point* points, long long count, int* steps, float* next, const float* forces, long long sources,
    float* heard, long long receivers) {
    const long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    const Point point = points[index];
    const int step = steps[point.number]++;
    if (point.source >= 0) next[point.cell] += forces[step * sources + point.source];
    if (point.receiver >= 0) heard[step * receivers + point.receiver] = next[point.cell];
}

// Above a free surface lies the field's negative image. Each row of blocks takes one box that starts below the surface.
extern "C" __global__ void mirror(const Tile* boxes, Layout layout, float* next) {
    const Tile box = boxes[blockIdx.y];
    const long long cell = box.front * layout.pitch + (long long)blockIdx.x * THREADS + threadIdx.x;
    if (cell >= box.back * layout.pitch) return;
    for (int z = box.top; z < box.bottom; z++) {
        next[layout.origin + cell - z * layout.plane] = -next[layout.origin + cell + z * layout.plane];
    }
}

// Planes and rows of a time level, and the buffer that holds them one after another.
struct Strip {
    float* cells;
    float4* buffer;
    long long planes, rows;
};

// All faces in one launch, a row of blocks for each strip. The buffers may be the host's, so a few blocks do it all:
// more would only keep the stencil from the multiprocessors while they wait for the bus.
extern "C" __global__ void copy_strips(const Strip* strips, Layout layout, long long packing) {
    const Strip strip = strips[blockIdx.y];
    const unsigned quads = (layout.width + 3) / 4, rows = strip.rows, count = strip.planes * rows * quads;
    for (unsigned index = blockIdx.x * THREADS + threadIdx.x; index < count; index += gridDim.x * THREADS) {
        const unsigned line = index / quads;
        float* row = strip.cells + line / rows * layout.plane + line % rows * layout.pitch;
        float4* cells = reinterpret_cast<float4*>(row) + index % quads;
        if (packing) {
            strip.buffer[index] = *cells;
        } else {
            *cells = strip.buffer[index];
        }
    }
}
