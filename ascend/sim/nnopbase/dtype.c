// Element types and the conversions between them. The 16-bit ones are free of branches, so that they vectorise.
#include "op.h"

static const struct {
    size_t size;
    const char *name;
} dtypes[] = {
    [ACL_FLOAT] = {4, "float32"},  [ACL_FLOAT16] = {2, "float16"}, [ACL_BF16] = {2, "bfloat16"},
    [ACL_DOUBLE] = {8, "float64"}, [ACL_BOOL] = {1, "bool"},       [ACL_INT8] = {1, "int8"},
    [ACL_INT16] = {2, "int16"},    [ACL_INT32] = {4, "int32"},     [ACL_INT64] = {8, "int64"},
    [ACL_UINT8] = {1, "uint8"},    [ACL_UINT16] = {2, "uint16"},   [ACL_UINT32] = {4, "uint32"},
    [ACL_UINT64] = {8, "uint64"},
};

enum { CHUNK = 512 };

size_t sim_dtype_size(aclDataType dtype) { return (size_t)dtype < SIM_COUNT(dtypes) ? dtypes[dtype].size : 0; }

const char *sim_dtype_name(aclDataType dtype) { return sim_dtype_size(dtype) ? dtypes[dtype].name : "unknown"; }

typedef union {
    float f;
    uint32_t u;
} Bits;

static inline float float_of(uint32_t u) { return (Bits){.u = u}.f; }
static inline uint32_t bits_of(float f) { return (Bits){.f = f}.u; }

static inline float from_half(uint32_t h) {
    uint32_t magnitude = h & 0x7fff;
    uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    uint32_t normal = (magnitude << 13) + (rebias << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of((magnitude < 0x400 ? subnormal : normal) | (h & 0x8000) << 16);
}

static inline uint16_t to_half(float f) {
    uint32_t magnitude = bits_of(f) & 0x7fffffff;
    uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Next to 0.5, a float's last place is 2^-24, the subnormals' step.
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t h = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
    h = magnitude >= bits_of(65536.0f) ? 0x7c00 : h;
    h = magnitude > bits_of(INFINITY) ? 0x7e00 : h;
    return (uint16_t)(h | (bits_of(f) >> 16 & 0x8000));
}

static inline uint16_t to_bfloat(float f) {
    uint32_t u = bits_of(f);
    return (uint16_t)((u & 0x7fffffff) > bits_of(INFINITY) ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16);
}

SIM_ALSO_FOR("avx2") static void widen(float *restrict dst, const uint16_t *restrict src, bool bfloat, int64_t n) {
    if (bfloat)
        for (int64_t i = 0; i < n; i++)
            dst[i] = float_of((uint32_t)src[i] << 16);
    else
        for (int64_t i = 0; i < n; i++)
            dst[i] = from_half(src[i]);
}

SIM_ALSO_FOR("avx2") static void narrow(uint16_t *restrict dst, const float *restrict src, bool bfloat, int64_t n) {
    if (bfloat)
        for (int64_t i = 0; i < n; i++)
            dst[i] = to_bfloat(src[i]);
    else
        for (int64_t i = 0; i < n; i++)
            dst[i] = to_half(src[i]);
}

void sim_load(float *restrict dst, const void *restrict src, aclDataType dtype, int64_t first, int64_t n) {
    if (dtype == ACL_FLOAT)
        memcpy(dst, (const float *)src + first, (size_t)n * sizeof *dst);
    else
        widen(dst, (const uint16_t *)src + first, dtype == ACL_BF16, n);
}

void sim_store(void *restrict dst, aclDataType dtype, int64_t first, const float *restrict src, int64_t n) {
    if (dtype == ACL_FLOAT)
        memcpy((float *)dst + first, src, (size_t)n * sizeof *src);
    else
        narrow((uint16_t *)dst + first, src, dtype == ACL_BF16, n);
}

void sim_round(float *values, aclDataType dtype, int64_t n) {
    uint16_t rounded[CHUNK];
    for (int64_t at = 0; at < n && dtype != ACL_FLOAT; at += CHUNK) {
        sim_store(rounded, dtype, 0, values + at, sim_min(CHUNK, n - at));
        sim_load(values + at, rounded, dtype, 0, sim_min(CHUNK, n - at));
    }
}

// One element, as both kinds of number.
typedef struct {
    double real;
    int64_t whole;
} Number;

static Number whole(int64_t n) { return (Number){(double)n, n}; }

// Toward zero; NaN, and whatever int64 cannot hold, becomes 0.
static Number real(double x) { return (Number){x, fabs(x) < 0x1p63 ? (int64_t)x : 0}; }

static Number get(const void *p, aclDataType dtype, int64_t i) {
    float f;
    switch (dtype) {
    case ACL_DOUBLE: return real(((const double *)p)[i]);
    case ACL_BOOL: return whole(((const uint8_t *)p)[i] != 0);
    case ACL_INT8: return whole(((const int8_t *)p)[i]);
    case ACL_INT16: return whole(((const int16_t *)p)[i]);
    case ACL_INT32: return whole(((const int32_t *)p)[i]);
    case ACL_INT64: return whole(((const int64_t *)p)[i]);
    case ACL_UINT8: return whole(((const uint8_t *)p)[i]);
    case ACL_UINT16: return whole(((const uint16_t *)p)[i]);
    case ACL_UINT32: return whole(((const uint32_t *)p)[i]);
    case ACL_UINT64: return (Number){(double)((const uint64_t *)p)[i], ((const int64_t *)p)[i]};
    default: sim_load(&f, p, dtype, i, 1); return real(f);
    }
}

static void put(void *p, aclDataType dtype, int64_t i, Number n) {
    if (1u << dtype & FLOATS)
        sim_store(p, dtype, i, &(float){(float)n.real}, 1);
    else if (dtype == ACL_DOUBLE)
        ((double *)p)[i] = n.real;
    else if (dtype == ACL_BOOL)
        ((uint8_t *)p)[i] = n.real != 0;
    else // the low bytes: every Ascend host is little-endian
        memcpy((char *)p + (size_t)i * sim_dtype_size(dtype), &n.whole, sim_dtype_size(dtype));
}

void sim_convert(void *dst, aclDataType to, const void *src, aclDataType from, int64_t n) {
    if (to == from) {
        memmove(dst, src, (size_t)n * sim_dtype_size(to));
    } else if (1u << to & FLOATS && 1u << from & FLOATS) {
        float values[CHUNK];
        for (int64_t at = 0; at < n; at += CHUNK) {
            sim_load(values, src, from, at, sim_min(CHUNK, n - at));
            sim_store(dst, to, at, values, sim_min(CHUNK, n - at));
        }
    } else {
        for (int64_t i = 0; i < n; i++)
            put(dst, to, i, get(src, from, i));
    }
}
