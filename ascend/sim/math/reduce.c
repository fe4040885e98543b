// ArgMax, LogSumExp, ReduceSum and Amax. Phase 1 moves the reduced dims last, so that the kernels see rows.
#include "op.h"

enum { SELF, RESULT };
enum { WIDTH }; // ints

// Checks out's dims and rearranges self. Bit i of reduced stands for dim i.
static aclnnStatus plan(Op *op, unsigned reduced, bool keepDim) {
    Tensor *self = &op->tensors[SELF], want = {0};
    op->ints[WIDTH] = 1;
    for (int i = 0; i < self->rank; i++) {
        if (reduced >> i & 1)
            op->ints[WIDTH] *= self->dims[i];
        if (keepDim || !(reduced >> i & 1))
            want.dims[want.rank++] = reduced >> i & 1 ? 1 : self->dims[i];
    }
    SIM_REQUIRE(op->ints[WIDTH] > 0, ERR_INVALID, "a reduced dim of %s is empty", sim_shape(self).text);
    for (int i = 0, moved = 0; i < self->rank; i++)
        if (reduced >> i & 1)
            sim_move_last(self, i - moved++);
    return sim_op_dims(op, RESULT, &want, ERR_INVALID);
}

static aclError zeros(const Op *op, const Tensor *t) {
    (void)op;
    memset(t[RESULT].data, 0, (size_t)sim_elements(&t[RESULT]) * sim_dtype_size(t[RESULT].dtype));
    return ACL_OK;
}

// The first of equals wins, and NaN beats every number.
static aclError arg_max(const Op *op, const Tensor *t) {
    int64_t n = op->ints[WIDTH], size = (int64_t)sim_dtype_size(t[RESULT].dtype);
    float *row = sim_floats(n);
    for (int64_t r = 0; r < sim_elements(&t[RESULT]); r++) {
        sim_load(row, t[SELF].data, t[SELF].dtype, r * n, n);
        int64_t best = 0;
        for (int64_t i = 1; i < n && !isnan(row[best]); i++)
            if (!(row[i] <= row[best]))
                best = i;
        sim_convert(t[RESULT].data + r * size, t[RESULT].dtype, &best, ACL_INT64, 1);
    }
    free(row);
    return ACL_OK;
}

aclnnStatus aclnnArgMaxGetWorkspaceSize(const aclTensor *self, int64_t dim, bool keepDim, aclTensor *out,
                                        uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = arg_max, .placeholder = zeros};
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, INDICES}};
    SIM_TRY(sim_op_begin(&op, "aclnnArgMax", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_axis(&op.tensors[SELF], &dim));
    SIM_TRY(plan(&op, 1u << dim, keepDim));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnArgMax)

// A Fold reduces a row of the operands t to one value, and may overwrite the row.
typedef float Fold(const Tensor *t, float *row, int64_t n);

static aclError fold_rows(const Op *op, const Tensor *t, Fold *fold) {
    int64_t n = op->ints[WIDTH];
    float *row = sim_floats(n);
    for (int64_t r = 0; r < sim_elements(&t[RESULT]); r++) {
        sim_load(row, t[SELF].data, t[SELF].dtype, r * n, n);
        float result = fold(t, row, n);
        sim_store(t[RESULT].data, t[RESULT].dtype, r, &result, 1);
    }
    free(row);
    return ACL_OK;
}

static float row_log_sum_exp(const Tensor *t, float *row, int64_t n) {
    float largest, sum = sim_exp_shifted(row, n, &largest);
    float result = isinf(largest) ? largest : largest + logf(sum);
    sim_round(&result, t[SELF].dtype, 1);
    return result;
}

// The sum is in float32, of elements that are first converted to the result's type.
static float row_sum(const Tensor *t, float *row, int64_t n) {
    sim_round(row, t[RESULT].dtype, n);
    float total = 0;
    for (int64_t i = 0; i < n; i++)
        total += row[i];
    return total;
}

// The documents do not say that a NaN wins, so here it does not.
static float row_maximum(const Tensor *t, float *row, int64_t n) {
    (void)t;
    float largest = -INFINITY;
    for (int64_t i = 0; i < n; i++)
        largest = row[i] > largest ? row[i] : largest;
    return largest;
}

static aclError log_sum_exp(const Op *op, const Tensor *t) { return fold_rows(op, t, row_log_sum_exp); }
static aclError sum(const Op *op, const Tensor *t) { return fold_rows(op, t, row_sum); }
static aclError maximum(const Op *op, const Tensor *t) { return fold_rows(op, t, row_maximum); }

static aclnnStatus plan_listed(Op *op, const char *name, const aclTensor *self, const aclIntArray *dims, bool keepDim,
                               const aclTensor *out) {
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    op->placeholder = zeros;
    SIM_TRY(sim_op_begin(op, name, operands, SIM_COUNT(operands)));
    const IntArray *axes = sim_op_use(op, SIM_INT_ARRAY, "dim", dims);
    if (!axes)
        return ERR_NULL;
    SIM_REQUIRE(axes->count > 0, ERR_INVALID, "an empty list of dims is not simulated");
    unsigned reduced = 0;
    for (int64_t i = 0; i < axes->count; i++) {
        int64_t dim = axes->values[i];
        SIM_TRY(sim_axis(&op->tensors[SELF], &dim));
        SIM_REQUIRE(!(reduced >> dim & 1), ERR_INVALID, "dim %" PRId64 " is listed twice", dim);
        reduced |= 1u << dim;
    }
    return plan(op, reduced, keepDim);
}

aclnnStatus aclnnLogSumExpGetWorkspaceSize(const aclTensor *self, const aclIntArray *dims, bool keepDim, aclTensor *out,
                                           uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = log_sum_exp};
    SIM_TRY(plan_listed(&op, "aclnnLogSumExp", self, dims, keepDim, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnLogSumExp)

aclnnStatus aclnnReduceSumGetWorkspaceSize(const aclTensor *self, const aclIntArray *dims, bool keepDim,
                                           aclDataType dtype, aclTensor *out, uint64_t *workspaceSize,
                                           aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = sum};
    SIM_TRY(plan_listed(&op, "aclnnReduceSum", self, dims, keepDim, out));
    SIM_REQUIRE(op.tensors[RESULT].dtype == dtype, ERR_INVALID, "out is %s, but dtype is %s",
                sim_dtype_name(op.tensors[RESULT].dtype), sim_dtype_name(dtype));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnReduceSum)

aclnnStatus aclnnAmaxGetWorkspaceSize(const aclTensor *self, const aclIntArray *dims, bool keepDim, aclTensor *out,
                                      uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = maximum};
    SIM_TRY(plan_listed(&op, "aclnnAmax", self, dims, keepDim, out));
    SIM_TRY(sim_op_dtype(&op, RESULT, SELF));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAmax)
