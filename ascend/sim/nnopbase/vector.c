// Arithmetic on float32 rows that several operators share.
#include "op.h"

// exp(x) for x <= 0, to about 2 units in the last place. Unlike libm's, a loop of it vectorises.
static inline float exp_negative(float x) {
    const float shifter = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    union {
        float f;
        uint32_t u;
    } n = {x * 1.44269504f + shifter};
    float k = n.f - shifter;
    float r = x - k * 0.693359375f + k * 2.12194440e-4f; // x - k ln 2, with ln 2 in two parts
    float p = 1.0f / 720 + r / 5040;
    p = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * p)))));
    n.u = (n.u + 127) << 23;
    return x < -87.0f ? 0 : p * n.f;
}

SIM_ALSO_FOR("avx2") static float exp_shifted(float *x, int64_t n, float *largest) {
    enum { WIDTH = 4 * LANES, BLOCK = 8 * WIDTH };
    float tops[WIDTH], top = -INFINITY;
    for (int j = 0; j < WIDTH; j++)
        tops[j] = top;
    for (int64_t i = 0; i < n; i += WIDTH)
        for (int64_t j = 0, end = sim_min(WIDTH, n - i); j < end; j++)
            tops[j] = x[i + j] > tops[j] ? x[i + j] : tops[j];
    for (int j = 0; j < WIDTH; j++)
        top = tops[j] > top ? tops[j] : top;
    *largest = top;

    for (int64_t i = 0; i < n; i++)
        x[i] = exp_negative(x[i] - top);

    // Short float32 sums go into a double, so that a vocabulary's worth of small terms is not lost.
    double sum = 0;
    int64_t i = 0;
    while (n - i >= LANES) {
        Lanes part = {0};
        for (int64_t end = sim_min(i + BLOCK, n); end - i >= LANES; i += LANES)
            part += *(const Lanes *)(x + i);
        for (int j = 0; j < LANES; j++)
            sum += part[j];
    }
    for (; i < n; i++)
        sum += x[i];
    return (float)sum;
}

float sim_exp_shifted(float *x, int64_t n, float *largest) { return exp_shifted(x, n, largest); }

// A value's place in the result: the lower key comes first.
static uint64_t key_of(float value, int64_t index, bool largest) {
    uint32_t bits;
    memcpy(&bits, &(float){value == 0 ? 0 : value}, sizeof bits);
    uint32_t ascending = isnan(value) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
    return (uint64_t)(largest ? ~ascending : ascending) << 32 | (uint64_t)index;
}

// Replaces the root of a max-heap.
static void replace_root(uint64_t *heap, int64_t n, uint64_t key) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < n; at = child) {
        child += child + 1 < n && heap[child + 1] > heap[child];
        if (heap[child] <= key)
            break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

// The heap lives in chosen, and each key that leaves it frees the place where its index belongs.
void sim_top_k(int64_t *chosen, int64_t k, const float *row, int64_t n, bool largest) {
    uint64_t *heap = memset(chosen, 0xff, (size_t)k * sizeof *heap);
    for (int64_t i = 0; i < n && k > 0; i++) {
        uint64_t key = key_of(row[i], i, largest);
        if (key < heap[0])
            replace_root(heap, k, key);
    }
    for (int64_t i = k - 1; i >= 0; i--) {
        uint32_t index = (uint32_t)heap[0];
        replace_root(heap, i, heap[i]);
        chosen[i] = index;
    }
}

float sim_quantize_row(int8_t *dst, const float *row, int64_t n) {
    float largest = 0;
    for (int64_t i = 0; i < n; i++)
        largest = fabsf(row[i]) > largest || isnan(row[i]) ? fabsf(row[i]) : largest;
    float scale = largest / INT8_MAX;
    for (int64_t i = 0; i < n; i++)
        dst[i] = sim_to_int8(row[i] / scale);
    return scale;
}

void sim_jitter(float *values, int64_t n, aclDataType dtype, uint64_t seed) {
    if (!sim_batch_rounding())
        return;
    float most = dtype == ACL_BF16 ? 0x1p-11f : 0x1p-14f;
    for (int64_t i = 0; i < n && dtype != ACL_FLOAT; i++) {
        seed = (seed ^ seed >> 29) * UINT64_C(0x9e3779b97f4a7c15) + 1;
        values[i] *= 1 + most * ((float)(seed >> 40) * 0x1p-23f - 1);
    }
}
