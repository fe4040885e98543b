// The inner loops of the matmul operators. Each reads its weight in place, in the order of memory.
#include "op.h"

enum { COLUMNS = 4, ROWS = 3 };

// Sets out[r * n + c] to the dot product of row r of x and row c of w. Both have k floats, a multiple of LANES.
static inline __attribute__((always_inline)) void dot_tile(float *out, int64_t n, const float *x, const float *w,
                                                           int64_t k, int rows) {
    Lanes sums[ROWS][COLUMNS] = {0};
    for (int64_t i = 0; i < k; i += LANES)
        for (int c = 0; c < COLUMNS; c++)
            for (int r = 0; r < rows; r++)
                sums[r][c] += *(const Lanes *)(x + r * k + i) * *(const Lanes *)(w + c * k + i);
    for (int r = 0; r < rows; r++) {
        for (int c = 0; c < COLUMNS; c++) {
            Lanes s = sums[r][c];
            out[r * n + c] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
        }
    }
}

SIM_ALSO_FOR("fma") static void dot_band(float *out, int64_t n, const float *x, const float *w, int64_t k, int64_t m) {
    int64_t r = 0;
    for (; r + ROWS <= m; r += ROWS)
        dot_tile(out + r * n, n, x + r * k, w, k, ROWS);
    for (; r < m; r++)
        dot_tile(out + r * n, n, x + r * k, w, k, 1);
}

// Widens rows first..first+count-1, each to a multiple of LANES; the rest of each stays zero.
static void load_rows(float *dst, const Tensor *t, int64_t first, int64_t count) {
    int64_t k = sim_last_dim(t);
    for (int64_t r = 0; r < count; r++)
        sim_load(dst + r * (int64_t)sim_align((uint64_t)k, LANES), t->data, t->dtype, (first + r) * k, k);
}

// For a weight stored [n,k]. A tile is always whole, so the sums have room for one past the end of each row.
static void multiply_by_output(float *out, const Tensor *x, int64_t first, int64_t rows, const Tensor *w) {
    int64_t n = w->dims[0], k = (int64_t)sim_align((uint64_t)w->dims[1], LANES), width = n + COLUMNS;
    float *memory = sim_floats(LANES + (COLUMNS + rows) * k + rows * width);
    float *tile = (float *)sim_align((uintptr_t)memory, sizeof(Lanes)), *inputs = tile + COLUMNS * k;
    float *sums = inputs + rows * k;
    load_rows(inputs, x, first, rows);
    for (int64_t c = 0; c < n; c += COLUMNS) {
        load_rows(tile, w, c, sim_min(COLUMNS, n - c));
        dot_band(sums + c, width, inputs, tile, k, rows);
    }
    for (int64_t r = 0; r < rows; r++)
        memcpy(out + r * n, sums + r * width, (size_t)n * sizeof *out);
    free(memory);
}

// Adds to out the product of COLUMNS inputs with their rows of weights.
SIM_ALSO_FOR("fma") static void add_terms(float *restrict out, const float *x, const float *w, int64_t n) {
    for (int64_t c = 0; c < n; c++)
        for (int i = 0; i < COLUMNS; i++)
            out[c] += x[i] * w[i * n + c];
}

// For a weight stored [k,n].
static void multiply_by_input(float *out, const Tensor *x, int64_t first, int64_t rows, const Tensor *w) {
    int64_t n = w->dims[0], k = w->dims[1], padded = (int64_t)sim_align((uint64_t)k, LANES);
    float *tile = sim_floats(COLUMNS * n + rows * padded), *inputs = tile + COLUMNS * n;
    load_rows(inputs, x, first, rows);
    memset(out, 0, (size_t)(rows * n) * sizeof *out);
    for (int64_t i = 0; i < k; i += COLUMNS) {
        int64_t loaded = sim_min(COLUMNS, k - i) * n;
        sim_load(tile, w->data, w->dtype, i * n, loaded);
        memset(tile + loaded, 0, (size_t)(COLUMNS * n - loaded) * sizeof *tile);
        for (int64_t r = 0; r < rows; r++)
            add_terms(out + r * n, inputs + r * padded + i, tile, n);
    }
    free(tile);
}

void sim_multiply(float *out, const Tensor *x, int64_t first, int64_t rows, const Tensor *w) {
    (sim_dense_from(w, 0) ? multiply_by_output : multiply_by_input)(out, x, first, rows, w);
}

SIM_ALSO_FOR("avx2") static void dot_int8(int32_t *sums, const int8_t *x, const int8_t *w, int64_t n, int64_t k) {
    int16_t *wide = sim_alloc((size_t)k * sizeof *wide);
    for (int64_t i = 0; i < k; i++)
        wide[i] = x[i];
    for (int64_t c = 0; c < n; c++) {
        int32_t sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += wide[i] * (int16_t)w[c * k + i];
        sums[c] = sum;
    }
    free(wide);
}

SIM_ALSO_FOR("avx2")
static void add_int8_terms(int32_t *restrict sums, const int8_t *x, const int8_t *w, int64_t n, int64_t k) {
    memset(sums, 0, (size_t)n * sizeof *sums);
    for (int64_t i = 0; i < k; i++)
        for (int64_t c = 0; c < n; c++)
            sums[c] += x[i] * w[i * n + c];
}

void sim_multiply_int8(int32_t *sums, const int8_t *x, const Tensor *w) {
    (sim_dense_from(w, 0) ? dot_int8 : add_int8_terms)(sums, x, (const int8_t *)w->data, w->dims[0], w->dims[1]);
}

// A 64-bit scale is a float32 in the low word, of which the hardware reads the top 19 bits.
void sim_load_scales(float *dst, const Tensor *t, int64_t first, int64_t n) {
    if (!(1u << t->dtype & PACKED_SCALES)) {
        sim_load(dst, t->data, t->dtype, first, n);
        return;
    }
    for (int64_t i = 0; i < n; i++)
        memcpy(&dst[i], &(uint32_t){(uint32_t)((const uint64_t *)t->data)[first + i] & 0xffffe000}, sizeof *dst);
}

Tensor sim_antiquantize(const Tensor *weight, const Tensor *scale, const Tensor *offset, int64_t matrix,
                        int64_t group) {
    int64_t k = weight->dims[weight->rank - 2], n = sim_outputs(weight), groups = (k + group - 1) / group;
    float *values = sim_floats(k * n), *scales = sim_floats(2 * n), *offsets = scales + n;
    const int8_t *codes = (const int8_t *)weight->data;
    for (int64_t i = 0; i < k; i++) {
        if (i % group == 0) {
            int64_t first = (matrix * groups + i / group) * n;
            sim_load(scales, scale->data, scale->dtype, first, n);
            if (offset)
                sim_load(offsets, offset->data, offset->dtype, first, n);
        }
        for (int64_t c = 0, at = (matrix * k + i) * n; c < n; c++, at++) {
            int code = weight->dtype == ACL_INT8 ? codes[at] : (((uint8_t)codes[at / 2] >> at % 2 * 4 & 15) ^ 8) - 8;
            values[i * n + c] = ((float)code + offsets[c]) * scales[c];
        }
    }
    sim_round(values, scale->dtype, k * n);
    free(scales);
    return (Tensor){ACL_FLOAT, 2, .dims = {n, k}, .strides = {1, n}, .data = (char *)values};
}
