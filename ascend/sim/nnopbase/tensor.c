// Shapes and strided views.
#include <stdio.h>

#include "op.h"

int64_t sim_product(const Tensor *t, int from, int to) {
    int64_t n = 1;
    for (int i = from; i < to; i++)
        n *= t->dims[i];
    return n;
}

int64_t sim_span(const Tensor *t) {
    int64_t last = 0;
    for (int i = 0; i < t->rank; i++) {
        if (t->dims[i] == 0)
            return 0;
        last += (t->dims[i] - 1) * t->strides[i];
    }
    return last + 1;
}

bool sim_dense_from(const Tensor *t, int from) {
    int64_t stride = 1;
    for (int i = t->rank - 1; i >= from; stride *= t->dims[i--])
        if (t->dims[i] != 1 && t->strides[i] != stride)
            return sim_elements(t) == 0;
    return true;
}

void sim_make_dense(Tensor *t) {
    for (int i = t->rank - 1; i >= 0; i--)
        t->strides[i] = i == t->rank - 1 ? 1 : t->strides[i + 1] * t->dims[i + 1];
}

bool sim_same_dims(const Tensor *a, const Tensor *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

Shape sim_shape(const Tensor *t) {
    Shape shape = {"["};
    char *end = shape.text + 1;
    for (int i = 0; i < t->rank; i++)
        end += sprintf(end, i ? ",%" PRId64 : "%" PRId64, t->dims[i]);
    *end = ']';
    return shape;
}

aclnnStatus sim_axis(const Tensor *t, int64_t *dim) {
    SIM_REQUIRE(*dim >= -t->rank && *dim < t->rank, ERR_INVALID, "%s has no dim %" PRId64, sim_shape(t).text, *dim);
    *dim += *dim < 0 ? t->rank : 0;
    return ACL_OK;
}

void sim_move_last(Tensor *t, int64_t dim) {
    int64_t size = t->dims[dim], stride = t->strides[dim];
    for (; dim < t->rank - 1; dim++) {
        t->dims[dim] = t->dims[dim + 1];
        t->strides[dim] = t->strides[dim + 1];
    }
    t->dims[dim] = size;
    t->strides[dim] = stride;
}

aclnnStatus sim_broadcast(Tensor *t, const Tensor *like) {
    Tensor wide = *t;
    bool fits = t->rank <= like->rank;
    wide.rank = like->rank;
    for (int i = like->rank - 1, j = t->rank - 1; i >= 0; i--, j--) {
        bool repeated = j < 0 || t->dims[j] == 1;
        fits &= repeated || t->dims[j] == like->dims[i];
        wide.dims[i] = like->dims[i];
        wide.strides[i] = repeated ? 0 : t->strides[j];
    }
    SIM_REQUIRE(fits, ERR_INVALID, "%s cannot be broadcast to %s", sim_shape(t).text, sim_shape(like).text);
    *t = wide;
    return ACL_OK;
}

// Walks the dims before dense, from which on both views are runs of elements.
static void copy_from(const Tensor *dst, char *to, const Tensor *src, const char *from, int dim, int dense) {
    if (dim == dense) {
        sim_convert(to, dst->dtype, from, src->dtype, sim_product(dst, dense, dst->rank));
        return;
    }
    int64_t to_step = dst->strides[dim] * (int64_t)sim_dtype_size(dst->dtype);
    int64_t from_step = src->strides[dim] * (int64_t)sim_dtype_size(src->dtype);
    for (int64_t i = 0; i < dst->dims[dim]; i++)
        copy_from(dst, to + i * to_step, src, from + i * from_step, dim + 1, dense);
}

void sim_copy(const Tensor *dst, const Tensor *src) {
    int dense = 0;
    while (!sim_dense_from(dst, dense) || !sim_dense_from(src, dense))
        dense++;
    if (sim_elements(dst) > 0)
        copy_from(dst, dst->data, src, src->data, 0, dense);
}
