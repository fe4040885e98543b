// Tensors for tests, with conversions that owe nothing to the stand-in's.
#include <stdio.h>

#include "harness.h"

enum { MAX_MADE = 512 };

typedef struct {
    aclTensor *handle;
    aclDataType dtype;
    uint64_t rank;
    int64_t dims[8], strides[8], offset, count;
    char *address;
} Made;

static Made tensors[MAX_MADE];
static aclTensorList *lists[MAX_MADE];
static aclIntArray *arrays[MAX_MADE];
static aclScalar *scalars[MAX_MADE];
static size_t tensor_count, list_count, array_count, scalar_count;

uint64_t workspace_size;
aclOpExecutor *executor;

void release_descriptors(void) {
    while (tensor_count)
        OK(aclDestroyTensor(tensors[--tensor_count].handle));
    while (list_count)
        OK(aclDestroyTensorList(lists[--list_count]));
    while (array_count)
        OK(aclDestroyIntArray(arrays[--array_count]));
    while (scalar_count)
        OK(aclDestroyScalar(scalars[--scalar_count]));
}

static Made *made(const aclTensor *t) {
    Made *m = tensors;
    while (m->handle != t)
        m++;
    return m;
}

static size_t size_of(aclDataType dtype) {
    switch (dtype) {
    case ACL_INT64:
    case ACL_UINT64: return 8;
    case ACL_FLOAT:
    case ACL_INT32: return 4;
    case ACL_INT8:
    case ACL_BOOL: return 1;
    default: return 2;
    }
}

static int64_t product(Ints dims) {
    int64_t n = 1;
    for (uint64_t i = 0; i < dims.count; i++)
        n *= dims.at[i];
    return n;
}

static aclTensor *keep(aclTensor *handle, aclDataType dtype, Ints dims, void *address) {
    CHECK(handle);
    Made *m = &tensors[tensor_count++];
    *m = (Made){.handle = handle, .dtype = dtype, .rank = dims.count, .count = product(dims), .address = address};
    memcpy(m->dims, dims.at, dims.count * sizeof *dims.at);
    for (int64_t i = (int64_t)dims.count - 1, stride = 1; i >= 0; stride *= dims.at[i--])
        m->strides[i] = stride;
    return handle;
}

aclTensor *tensor_at(aclDataType dtype, Ints dims, void *address) {
    return keep(aclCreateTensor(dims.at, dims.count, dtype, NULL, 0, ACL_FORMAT_ND, dims.at, dims.count, address),
                dtype, dims, address);
}

aclTensor *blank(aclDataType dtype, Ints dims) {
    return tensor_at(dtype, dims, device_bytes((size_t)product(dims) * size_of(dtype) + (product(dims) == 0)));
}

aclTensor *view(const aclTensor *storage, Ints dims, Ints strides, int64_t offset) {
    const Made *m = made(storage);
    aclTensor *t = keep(
        aclCreateTensor(dims.at, dims.count, m->dtype, strides.at, offset, ACL_FORMAT_ND, m->dims, m->rank, m->address),
        m->dtype, dims, m->address);
    memcpy(made(t)->strides, strides.at, dims.count * sizeof *strides.at);
    made(t)->offset = offset;
    return t;
}

aclTensorList *list_of(const aclTensor *t) {
    if (!t)
        return NULL;
    const Made *m = made(t);
    const aclTensor *item = aclCreateTensor(m->dims, m->rank, m->dtype, m->strides, m->offset, ACL_FORMAT_ND,
                                            &(int64_t){INT64_MAX}, 1, m->address);
    return lists[list_count++] = aclCreateTensorList(&item, 1);
}

aclIntArray *int_array(Ints values) { return arrays[array_count++] = aclCreateIntArray(values.at, values.count); }

aclScalar *scalar(float value) { return scalars[scalar_count++] = aclCreateScalar(&value, ACL_FLOAT); }

aclScalar *integer(int64_t value) { return scalars[scalar_count++] = aclCreateScalar(&value, ACL_INT64); }

char *address_of(const aclTensor *t) { return made(t)->address; }

// The low bytes of the result are the element. A float16 must be zero or normal.
static uint64_t encode(aclDataType dtype, double value) {
    uint32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    switch (dtype) {
    case ACL_FLOAT: return bits;
    case ACL_BF16: return bits >> 16;
    case ACL_FLOAT16: return value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    default: return (uint64_t)(int64_t)value;
    }
}

static double decode(aclDataType dtype, uint64_t bits) {
    float value;
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    switch (dtype) {
    case ACL_FLOAT:
    case ACL_BF16:
        memcpy(&value, &(uint32_t){(uint32_t)(dtype == ACL_BF16 ? bits << 16 : bits)}, sizeof value);
        return value;
    case ACL_FLOAT16:
        value = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent     ? ldexpf((float)(1024 + fraction), exponent - 25)
                               : ldexpf((float)fraction, -24);
        return bits >> 15 ? -value : value;
    case ACL_INT8: return (int8_t)bits;
    case ACL_INT32: return (int32_t)bits;
    default: return (double)(int64_t)bits;
    }
}

static void write_elements(const Made *m, int64_t first, int64_t count, Values values) {
    size_t size = size_of(m->dtype), n = (size_t)count * size;
    char *bytes = malloc(n + 1);
    for (size_t i = 0; i < (size_t)count; i++)
        memcpy(bytes + i * size, &(uint64_t){encode(m->dtype, values.at[i % values.count])}, size);
    OK(aclrtMemcpy(m->address + (size_t)first * size, n, bytes, n, ACL_MEMCPY_HOST_TO_DEVICE));
    free(bytes);
}

void put(const aclTensor *t, int64_t first, Values values) {
    write_elements(made(t), first, (int64_t)values.count, values);
}

aclTensor *tensor(aclDataType dtype, Ints dims, Values values) {
    aclTensor *t = blank(dtype, dims);
    write_elements(made(t), 0, product(dims), values);
    return t;
}

double element(const aclTensor *t, int64_t i) {
    const Made *m = made(t);
    size_t size = size_of(m->dtype);
    uint64_t bits = 0;
    CHECK(aclrtMemcpy(&bits, size, m->address + (size_t)i * size, size, ACL_MEMCPY_DEVICE_TO_HOST) == ACL_OK);
    return decode(m->dtype, bits);
}

void expect(const aclTensor *t, double tolerance, Values values, const char *file, int line) {
    check_status(sync_stream(), ACL_OK, NULL, file, line);
    check(made(t)->count % (int64_t)values.count == 0, "the number of values does not fit", file, line);
    for (int64_t i = 0; i < made(t)->count; i++) {
        double got = element(t, i), want = values.at[(size_t)i % values.count];
        char what[100];
        snprintf(what, sizeof what, "element %d is %.9g, want %.9g", (int)i, got, want);
        check(got == want || fabs(got - want) <= tolerance || (isnan(got) && isnan(want)), what, file, line);
    }
}
