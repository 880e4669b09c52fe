// The renderer's kernels. on_gpu.py declares the constants in capitals, and fills the structs.
// They do the sums of ray.py and bricks.py in the same order, so the picture is the CPU's. Those files explain them.

struct Triple {
    float z, y, x;
};

struct Counts {
    int z, y, x;
};

struct Rays {
    Triple corner, down, right, step, low, high;
};

struct Extent {
    Triple low, high, first, last, top;
};

struct Strides {
    int plane, row, map_plane, map_row;
};

struct Paint {
    float base, scale, shaded;
    Triple slope, lamp;
};

// The eight cells around a point: `at` is the first, and w, v and u say how far beyond it the point lies.
struct Cell {
    int at;
    float w, v, u;
    float2 a, b, c, d;
};

constexpr int CUBE = 1 << SHIFT;

// Both give `b` if `a` is NaN.
__device__ __forceinline__ float least(float a, float b) { return a < b ? a : b; }
__device__ __forceinline__ float most(float a, float b) { return a > b ? a : b; }

__device__ __forceinline__ float mix(float from, float to, float part) { return fmaf(part, to - from, from); }
__device__ __forceinline__ float mix(float2 ends, float part) { return mix(ends.x, ends.y, part); }
__device__ __forceinline__ float2 pair(const float* cells) { return make_float2(cells[0], cells[1]); }
__device__ __forceinline__ long long own_number() { return (long long)blockIdx.x * THREADS + threadIdx.x; }

__device__ __forceinline__ Triple along(Triple start, Triple step, float count) {
    return {fmaf(count, step.z, start.z), fmaf(count, step.y, start.y), fmaf(count, step.x, start.x)};
}

// The steps after which a ray enters a box, and leaves it.
__device__ __forceinline__ float2 span(Triple origin, Triple step, Triple low, Triple high) {
    const float z0 = (low.z - origin.z) / step.z, z1 = (high.z - origin.z) / step.z;
    const float y0 = (low.y - origin.y) / step.y, y1 = (high.y - origin.y) / step.y;
    const float x0 = (low.x - origin.x) / step.x, x1 = (high.x - origin.x) / step.x;
    return make_float2(most(most(least(z0, z1), least(y0, y1)), least(x0, x1)),
                       least(least(most(z0, z1), most(y0, y1)), most(x0, x1)));
}

__device__ __forceinline__ Triple in_brick(const Extent& extent, Triple point) {
    return {least(most(point.z, extent.first.z), extent.last.z) - extent.first.z,
            least(most(point.y, extent.first.y), extent.last.y) - extent.first.y,
            least(most(point.x, extent.first.x), extent.last.x) - extent.first.x};
}

__device__ __forceinline__ float to_wall(float position, int cube, float cubes, float step, float inverse) {
    const float wall = float(cube) + (step > 0 ? cubes : 1 - cubes);
    return (wall * CUBE - position) * inverse;
}

__device__ __forceinline__ Cell cell_at(const float* __restrict__ cells, Strides strides, Triple point) {
    const int k = point.z, j = point.y, i = point.x, at = k * strides.plane + j * strides.row + i;
    const float *near = cells + at, *far = near + strides.plane;
    const float w = point.z - k, v = point.y - j, u = point.x - i;
    return {at, w, v, u, pair(near), pair(near + strides.row), pair(far), pair(far + strides.row)};
}

__device__ __forceinline__ int outward(float position, float part, float top) {
    const float before = position - part;
    return int(least(most(before + (part < 0.5f ? -1 : 2), 0), top) - before);
}

__device__ __forceinline__ float slope(float before, float after, float outer, float part) {
    return mix(after - before, part < 0.5f ? before - outer : outer - after, fabsf(part - 0.5f));
}

__device__ __forceinline__ float across(float a, float b, float c, float d, float v, float w) {
    return mix(mix(a, b, v), mix(c, d, v), w);
}

__device__ __forceinline__ float light(
    const float* __restrict__ cells, Strides strides, Triple top, const Paint& paint, Triple point, const Cell& cell) {
    const float w = cell.w, v = cell.v, u = cell.u;
    const float a = mix(cell.a, u), b = mix(cell.b, u), c = mix(cell.c, u), d = mix(cell.d, u);

    const float* beyond = cells + cell.at + outward(point.z, w, top.z) * strides.plane;
    float outer = mix(mix(pair(beyond), u), mix(pair(beyond + strides.row), u), v);
    const float dz = slope(mix(a, b, v), mix(c, d, v), outer, w) * paint.slope.z;

    beyond = cells + cell.at + outward(point.y, v, top.y) * strides.row;
    outer = mix(mix(pair(beyond), u), mix(pair(beyond + strides.plane), u), w);
    const float dy = slope(mix(a, c, w), mix(b, d, w), outer, v) * paint.slope.y;

    beyond = cells + cell.at + outward(point.x, u, top.x);
    outer = across(beyond[0], beyond[strides.row], beyond[strides.plane], beyond[strides.plane + strides.row], v, w);
    const float before = across(cell.a.x, cell.b.x, cell.c.x, cell.d.x, v, w);
    const float after = across(cell.a.y, cell.b.y, cell.c.y, cell.d.y, v, w);
    const float dx = slope(before, after, outer, u) * paint.slope.x;

    const float towards = dz * paint.lamp.z + dy * paint.lamp.y + dx * paint.lamp.x;
    const float facing = (fabsf(towards) + FLAT) / (sqrtf(dz * dz + dy * dy + dx * dx) + FLAT);
    return fmaf(least(facing, 1), DIFFUSE, AMBIENT);
}

// A pixel's colour is red, green, blue, and the part of the light that still gets through.
extern "C" __global__ void begin_picture(long long count, float4* colours) {
    if (own_number() < count) colours[own_number()] = make_float4(0, 0, 0, 1);
}

// Adds a brick behind what each ray has gathered.
extern "C" __global__ void __launch_bounds__(THREADS) march(
    const float* __restrict__ cells, const unsigned char* __restrict__ empty, Extent extent, Strides strides,
    const float4* __restrict__ table, Rays rays, Paint paint, const float* __restrict__ limits, long long rows,
    long long columns, float4* __restrict__ colours) {
    const int column = blockIdx.x * TILE_COLUMNS + threadIdx.x % TILE_COLUMNS;
    const int row = blockIdx.y * (THREADS / TILE_COLUMNS) + threadIdx.x / TILE_COLUMNS;
    if (row >= rows || column >= columns) return;
    const long long pixel = row * columns + column;
    const Triple step = rays.step, inverse = {1 / step.z, 1 / step.y, 1 / step.x};
    const Triple start = along(along(rays.corner, rays.down, row), rays.right, column);
    const float2 shown = span(start, step, rays.low, rays.high);
    const Triple origin = along(start, step, shown.x + 0.5f);
    const float2 own = span(origin, step, extent.low, extent.high);
    const float last = least(own.y, least(shown.y, limits[pixel]) - (shown.x + 0.5f));

    float4 colour = colours[pixel];
    float sample = ceilf(least(most(own.x, 0), FAR));
    while (sample < last && colour.w > OPAQUE) {
        const Triple point = in_brick(extent, along(origin, step, sample));
        const int k = int(point.z) >> SHIFT, j = int(point.y) >> SHIFT, i = int(point.x) >> SHIFT;
        const float cubes = empty[k * strides.map_plane + j * strides.map_row + i];
        if (cubes > 0) {
            float clear = to_wall(point.z, k, cubes, step.z, inverse.z);
            clear = least(clear, to_wall(point.y, j, cubes, step.y, inverse.y));
            clear = least(clear, to_wall(point.x, i, cubes, step.x, inverse.x));
            sample += most(truncf(least(clear, FAR) + ALMOST), 1);
            continue;
        }
        const Cell cell = cell_at(cells, strides, point);
        const float u = cell.u;
        const float value = across(mix(cell.a, u), mix(cell.b, u), mix(cell.c, u), mix(cell.d, u), cell.v, cell.w);
        const float entry = fmaf(value - paint.base, paint.scale, 0.5f);
        const float4 tint = table[entry >= entry ? int(least(most(entry, 0), ENTRIES - 1)) : ENTRIES];
        float weight = colour.w * tint.w;
        colour.w -= weight;
        if (paint.shaded && weight > 0) weight *= light(cells, strides, extent.top, paint, point, cell);
        colour.x = fmaf(weight, tint.x, colour.x);
        colour.y = fmaf(weight, tint.y, colour.y);
        colour.z = fmaf(weight, tint.z, colour.z);
        sample += 1;
    }
    colours[pixel] = colour;
}

// Begins the map of empty space: 0 for a cube in which some value would show, and FARTHEST for the others.
extern "C" __global__ void mark_cubes(
    long long count, const float* __restrict__ cells, Counts shape, Counts cubes, Paint paint,
    const short* __restrict__ shown, unsigned char* __restrict__ empty) {
    if (own_number() >= count) return;
    const int cube = own_number(), k = cube / cubes.x / cubes.y, j = cube / cubes.x % cubes.y, i = cube % cubes.x;
    float low = 3.4e38f, high = -3.4e38f;
    for (int z = k * CUBE; z <= (k + 1) * CUBE && z < shape.z; z++) {
        for (int y = j * CUBE; y <= (j + 1) * CUBE && y < shape.y; y++) {
            for (int x = i * CUBE; x <= (i + 1) * CUBE && x < shape.x; x++) {
                const float value = cells[(z * shape.y + y) * shape.x + x];
                low = least(value, low), high = most(value, high);
            }
        }
    }
    const int from = least(most((low - paint.base) * paint.scale, 0), ENTRIES - 1);
    const int to = least(most((high - paint.base) * paint.scale, 0), ENTRIES - 1);
    empty[cube] = shown[to + 2 < ENTRIES ? to + 2 : ENTRIES] > shown[from] ? 0 : FARTHEST;
}

// After one pass along each axis, the map has each cube's distance from the nearest that shows, by its longest side.
extern "C" __global__ void spread(
    long long count, const unsigned char* __restrict__ empty, long long length, long long stride,
    unsigned char* __restrict__ nearer) {
    if (own_number() >= count) return;
    const int cube = own_number(), place = cube / int(stride) % int(length);
    int nearest = empty[cube];
    for (int distance = 1; distance < nearest; distance++) {
        const int before = place >= distance ? empty[cube - distance * stride] : FARTHEST;
        const int after = place + distance < length ? empty[cube + distance * stride] : FARTHEST;
        const int other = before < after ? before : after;
        if (other < nearest) nearest = other > distance ? other : distance;
    }
    nearer[cube] = nearest;
}

struct Rgb {
    float channel[3];
};

// The volume over the ground and under the box's near edges, as bytes.
extern "C" __global__ void compose(
    long long count, const float4* __restrict__ colours, const float* __restrict__ ground,
    const unsigned char* __restrict__ edges, Rgb edge, unsigned char* __restrict__ picture) {
    const long long pixel = own_number();
    if (pixel >= count) return;
    const float4 colour = colours[pixel];
    const float gathered[3] = {colour.x, colour.y, colour.z};
#pragma unroll
    for (int k = 0; k < 3; k++) {
        float value = gathered[k] + colour.w * ground[3 * pixel + k];
        value += edges[pixel] / 255.0f * (edge.channel[k] - value);
        picture[3 * pixel + k] = least(most(value, 0), 1) * 255 + 0.5f;
    }
}
