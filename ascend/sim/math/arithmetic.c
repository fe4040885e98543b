// Add, InplaceAdd, Mul, Muls and Div, with broadcasting and the promotion of mixed types.
#include "op.h"

enum { SELF, OTHER }; // The result is the last operand, or SELF in InplaceAdd.
enum { FACTOR };      // reals

// Returns the elements of t as float32, repeated to the dims of like.
static float *widen(const Tensor *t, const Tensor *like) {
    Tensor from = *t, to = *like;
    sim_broadcast(&from, like);
    to.dtype = ACL_FLOAT;
    to.data = (char *)sim_floats(sim_elements(like));
    sim_copy(&to, &from);
    return (float *)to.data;
}

// A result has this precision, whatever the type that it is stored in.
static aclDataType promoted(const Tensor *t) { return t[SELF].dtype == t[OTHER].dtype ? t[SELF].dtype : ACL_FLOAT; }

// Stores values with the precision of dtype, and frees them.
static aclError finish(const Tensor *result, float *values, aclDataType dtype) {
    if (dtype != result->dtype)
        sim_round(values, dtype, sim_elements(result));
    sim_store(result->data, result->dtype, 0, values, sim_elements(result));
    free(values);
    return ACL_OK;
}

// An A2 has no fused multiply-add for bfloat16, so CANN rounds alpha to it, and the product too.
static aclError add(const Op *op, const Tensor *t) {
    const Tensor *result = op->operands[SELF].use & OUT ? &t[SELF] : &t[op->count - 1];
    int64_t n = sim_elements(result);
    aclDataType product = promoted(t) == ACL_BF16 ? ACL_BF16 : ACL_FLOAT;
    float *sum = widen(&t[SELF], result), *term = widen(&t[OTHER], result), alpha = (float)op->reals[FACTOR];
    sim_round(&alpha, product, 1);
    for (int64_t i = 0; i < n; i++)
        term[i] *= alpha;
    sim_round(term, product, n);
    for (int64_t i = 0; i < n; i++)
        sum[i] += term[i];
    free(term);
    return finish(result, sum, promoted(t));
}

static aclError multiply(const Op *op, const Tensor *t) {
    const Tensor *result = &t[op->count - 1];
    float *product = widen(&t[SELF], result), *factor = widen(&t[OTHER], result);
    for (int64_t i = 0, n = sim_elements(result); i < n; i++)
        product[i] *= factor[i];
    free(factor);
    return finish(result, product, promoted(t));
}

static aclError divide(const Op *op, const Tensor *t) {
    const Tensor *result = &t[op->count - 1];
    float *quotient = widen(&t[SELF], result), *divisor = widen(&t[OTHER], result);
    for (int64_t i = 0, n = sim_elements(result); i < n; i++)
        quotient[i] /= divisor[i];
    free(divisor);
    return finish(result, quotient, promoted(t));
}

// CANN rounds the factor to float16 for a float16 tensor, but keeps it in float32 for a bfloat16 one.
static aclError scale(const Op *op, const Tensor *t) {
    const Tensor *result = &t[op->count - 1];
    float *product = widen(&t[SELF], result), factor = (float)op->reals[FACTOR];
    if (t[SELF].dtype == ACL_FLOAT16)
        sim_round(&factor, ACL_FLOAT16, 1);
    for (int64_t i = 0, n = sim_elements(result); i < n; i++)
        product[i] *= factor;
    return finish(result, product, t[SELF].dtype);
}

static int64_t dim_from_end(const Tensor *t, int i) { return i <= t->rank ? t->dims[t->rank - i] : 1; }

static aclnnStatus plan_binary(Op *op, const char *name, const aclTensor *self, const aclTensor *other,
                               const aclTensor *out) {
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"other", other, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(op, name, operands, SIM_COUNT(operands)));
    Tensor a = op->tensors[SELF], b = op->tensors[OTHER], want = {.rank = (int)sim_max(a.rank, b.rank)};
    for (int i = 1; i <= want.rank; i++)
        want.dims[want.rank - i] = dim_from_end(&a, i) == 1 ? dim_from_end(&b, i) : dim_from_end(&a, i);
    SIM_TRY(sim_broadcast(&b, &want));
    return sim_op_dims(op, op->count - 1, &want, ERR_INVALID);
}

aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor *self, const aclTensor *other, const aclScalar *alpha,
                                     aclTensor *out, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = add};
    SIM_TRY(plan_binary(&op, "aclnnAdd", self, other, out));
    SIM_TRY(sim_op_scalar(&op, "alpha", alpha, ANY_DTYPE, &op.reals[FACTOR]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAdd)

aclnnStatus aclnnInplaceAddGetWorkspaceSize(const aclTensor *selfRef, const aclTensor *other, const aclScalar *alpha,
                                            uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = add};
    const Operand operands[] = {{"selfRef", selfRef, IN | OUT, FLOATS}, {"other", other, IN | STRIDED, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceAdd", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_scalar(&op, "alpha", alpha, ANY_DTYPE, &op.reals[FACTOR]));
    SIM_TRY(sim_broadcast(&op.tensors[OTHER], &op.tensors[SELF]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceAdd)

aclnnStatus aclnnMulGetWorkspaceSize(const aclTensor *self, const aclTensor *other, aclTensor *out,
                                     uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply};
    SIM_TRY(plan_binary(&op, "aclnnMul", self, other, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMul)

aclnnStatus aclnnMulsGetWorkspaceSize(const aclTensor *self, const aclScalar *other, aclTensor *out,
                                      uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = scale};
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnMuls", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_scalar(&op, "other", other, ANY_DTYPE, &op.reals[FACTOR]));
    SIM_TRY(sim_op_dims(&op, op.count - 1, &op.tensors[SELF], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMuls)

aclnnStatus aclnnDivGetWorkspaceSize(const aclTensor *self, const aclTensor *other, aclTensor *out,
                                     uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = divide};
    SIM_TRY(plan_binary(&op, "aclnnDiv", self, other, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnDiv)
