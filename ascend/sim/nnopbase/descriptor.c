// Tensors, tensor lists, int arrays and scalars.
#include "op.h"

// Sizes beyond this are mistakes, and below it no product of them overflows.
#define MAX_ELEMENTS 0x1p48

static aclnnStatus check_view(const Tensor *t, const int64_t *storageDims, uint64_t storageRank) {
    double elements = 1, last = (double)t->offset, storage = 1;
    bool negative = t->offset < 0;
    for (int i = 0; i < t->rank; i++) {
        negative |= t->dims[i] < 0 || t->strides[i] < 0;
        elements *= fmax((double)t->dims[i], 1);
        last += fmax((double)t->dims[i] - 1, 0) * (double)t->strides[i];
        elements = (double)t->strides[i] < MAX_ELEMENTS ? elements : INFINITY;
    }
    SIM_REQUIRE(!negative, ERR_INVALID, "a dim, a stride or the offset is negative");
    SIM_REQUIRE(elements < MAX_ELEMENTS && last < MAX_ELEMENTS, ERR_INVALID, "%s is too large", sim_shape(t).text);
    for (uint64_t i = 0; i < storageRank; i++)
        storage *= (double)storageDims[i];
    SIM_REQUIRE(sim_elements(t) == 0 || last < storage, ERR_INVALID,
                "the view %s reaches element %.0f of a storage of %.0f", sim_shape(t).text, last, storage);
    return ACL_OK;
}

static aclnnStatus describe(Tensor *t, const int64_t *dims, uint64_t rank, const int64_t *strides, aclFormat format) {
    SIM_REQUIRE(sim_dtype_size(t->dtype), ERR_INVALID, "dtype %d is not simulated", t->dtype);
    SIM_REQUIRE(format <= ACL_FORMAT_ND || format == ACL_FORMAT_NCL || format == ACL_FORMAT_FRACTAL_NZ, ERR_INVALID,
                "format %d is not simulated", format);
    SIM_REQUIRE(rank <= MAX_RANK, ERR_INVALID, "a tensor has at most %d dims, not %" PRIu64, MAX_RANK, rank);
    SIM_REQUIRE(dims || rank == 0, ERR_NULL, "the dims are NULL");
    t->rank = (int)rank;
    uint64_t dense = 1;
    for (int i = t->rank - 1; i >= 0; dense *= (uint64_t)dims[i--]) {
        t->dims[i] = dims[i];
        t->strides[i] = strides ? strides[i] : (int64_t)dense;
    }
    return ACL_OK;
}

aclTensor *aclCreateTensor(const int64_t *dims, uint64_t rank, aclDataType dtype, const int64_t *strides,
                           int64_t offset, aclFormat format, const int64_t *storageDims, uint64_t storageRank,
                           void *data) {
    SIM_ENTER();
    Tensor t = {.dtype = dtype, .base = (uintptr_t)data, .offset = offset};
    if (describe(&t, dims, rank, strides, format) || check_view(&t, storageDims, storageDims ? storageRank : 0))
        return NULL;
    t.tiled = format == ACL_FORMAT_FRACTAL_NZ;
    for (uint64_t i = 0; storageDims && i < storageRank; i++)
        t.tiled *= storageDims[i];
    return sim_handle_new(SIM_TENSOR, memcpy(sim_alloc(sizeof t), &t, sizeof t));
}

static void *refuse(const char *why) {
    sim_fail(ERR_NULL, "%s", why);
    return NULL;
}

aclTensorList *aclCreateTensorList(const aclTensor *const *items, uint64_t n) {
    SIM_ENTER();
    for (uint64_t i = 0; i < n; i++)
        if (!items || !sim_handle_get(SIM_TENSOR, items[i]))
            return refuse("an item is no live tensor");
    TensorList *list = sim_alloc(sizeof *list + n * sizeof *items);
    for (; list->count < n; list->count++)
        list->items[list->count] = items[list->count];
    return sim_handle_new(SIM_TENSOR_LIST, list);
}

aclIntArray *aclCreateIntArray(const int64_t *values, uint64_t n) {
    SIM_ENTER();
    if (!values && n > 0)
        return refuse("the values are NULL");
    IntArray *array = sim_alloc(sizeof *array + n * sizeof *values);
    for (; array->count < (int64_t)n; array->count++)
        array->values[array->count] = values[array->count];
    return sim_handle_new(SIM_INT_ARRAY, array);
}

aclScalar *aclCreateScalar(void *value, aclDataType dtype) {
    SIM_ENTER();
    if (!value || !sim_dtype_size(dtype))
        return refuse("the value is NULL or its dtype is not simulated");
    Scalar *scalar = sim_alloc(sizeof *scalar);
    scalar->dtype = dtype;
    sim_convert(&scalar->value, ACL_DOUBLE, value, dtype, 1);
    return sim_handle_new(SIM_SCALAR, scalar);
}

// CANN accepts NULL. Where it would corrupt its heap, this fails.
static aclnnStatus destroy(SimKind kind, const void *handle) {
    if (!handle)
        return ACL_OK;
    SIM_REQUIRE(sim_handle_get(kind, handle), ERR_INVALID,
                "%p is of another kind or already destroyed (a list destroys its tensors)", handle);
    free(sim_handle_take(handle));
    return ACL_OK;
}

aclnnStatus aclDestroyTensor(const aclTensor *tensor) {
    SIM_ENTER();
    return destroy(SIM_TENSOR, tensor);
}

aclnnStatus aclDestroyTensorList(const aclTensorList *handle) {
    SIM_ENTER();
    const TensorList *list = sim_handle_get(SIM_TENSOR_LIST, handle);
    bool twice = false;
    for (uint64_t i = 0; list && i < list->count; i++)
        twice |= destroy(SIM_TENSOR, list->items[i]) != ACL_OK;
    SIM_TRY(destroy(SIM_TENSOR_LIST, handle));
    return twice ? ERR_INVALID : ACL_OK;
}

aclnnStatus aclDestroyIntArray(const aclIntArray *array) {
    SIM_ENTER();
    return destroy(SIM_INT_ARRAY, array);
}

aclnnStatus aclDestroyScalar(const aclScalar *scalar) {
    SIM_ENTER();
    return destroy(SIM_SCALAR, scalar);
}
