// Phase 1: the checks that all operators share, and the making of an executor.
#include "op.h"

enum { LEAST_WORKSPACE = 1024 };

static aclnnStatus bind(const char *name, const Operand *operand, Tensor *t) {
    if (!operand->handle && operand->use & OPTIONAL) {
        *t = (Tensor){.rank = 1};
        return ACL_OK;
    }
    const Tensor *given = sim_handle_get(SIM_TENSOR, operand->handle);
    SIM_REQUIRE(given, ERR_NULL, "%s is %s", operand->name, operand->handle ? "no live tensor" : "NULL");
    SIM_REQUIRE(1u << given->dtype & operand->dtypes, ERR_INVALID, "%s cannot be %s", operand->name,
                sim_dtype_name(given->dtype));
    SIM_REQUIRE(sim_dense_from(given, 0) || !(operand->use & DENSE || sim_lacks("strided:", name)), ERR_INVALID,
                "%s must be contiguous", operand->name);
    SIM_REQUIRE(!given->tiled == !(operand->use & TILED), ERR_INVALID, "%s %s be in format NZ", operand->name,
                given->tiled ? "cannot" : "must");
    *t = *given;
    return ACL_OK;
}

aclnnStatus sim_op_begin(Op *op, const char *name, const Operand *operands, size_t count) {
    if (sim_require_context() != ACL_OK)
        return ERR_RUNTIME;
    SIM_REQUIRE(!sim_lacks("", name), ERR_NO_KERNEL, "this release has no kernel for the chip");
    op->head.name = name;
    for (; (size_t)op->count < count; op->count++) {
        op->operands[op->count] = operands[op->count];
        SIM_TRY(bind(name, &operands[op->count], &op->tensors[op->count]));
    }
    return ACL_OK;
}

const void *sim_op_use(Op *op, SimKind kind, const char *name, const void *handle) {
    const void *object = sim_handle_get(kind, handle);
    if (!object) {
        sim_fail(ERR_NULL, "%s is %s", name, handle ? "destroyed, or of another kind" : "NULL");
        return NULL;
    }
    size_t i = 0;
    while (op->others[i])
        i++;
    op->others[i] = handle;
    return object;
}

aclnnStatus sim_op_scalar(Op *op, const char *name, const aclScalar *handle, unsigned dtypes, double *value) {
    const Scalar *scalar = sim_op_use(op, SIM_SCALAR, name, handle);
    if (!scalar)
        return ERR_NULL;
    SIM_REQUIRE(1u << scalar->dtype & dtypes, ERR_INVALID, "%s cannot be %s", name, sim_dtype_name(scalar->dtype));
    *value = scalar->value;
    return ACL_OK;
}

aclnnStatus sim_op_only_tensor(Op *op, const char *name, const aclTensorList *handle, aclnnStatus code,
                               const aclTensor **tensor) {
    const TensorList *list = sim_op_use(op, SIM_TENSOR_LIST, name, handle);
    if (!list)
        return ERR_NULL;
    SIM_REQUIRE(list->count == 1, code, "%s must hold one tensor, not %" PRIu64, name, list->count);
    *tensor = list->items[0];
    return ACL_OK;
}

aclnnStatus sim_op_dims(const Op *op, int i, const Tensor *want, aclnnStatus code) {
    SIM_REQUIRE(sim_same_dims(&op->tensors[i], want), code, "%s is %s, but must be %s", op->operands[i].name,
                sim_shape(&op->tensors[i]).text, sim_shape(want).text);
    return ACL_OK;
}

aclnnStatus sim_op_dtype(const Op *op, int i, int j) {
    aclDataType got = op->tensors[i].dtype, want = op->tensors[j].dtype;
    SIM_REQUIRE(got == want, ERR_INVALID, "%s is %s, but %s is %s", op->operands[i].name, sim_dtype_name(got),
                op->operands[j].name, sim_dtype_name(want));
    return ACL_OK;
}

uint64_t sim_op_staging(const Op *op, int i) {
    const Tensor *t = &op->tensors[i];
    if (op->operands[i].use & STRIDED || sim_dense_from(t, 0))
        return 0;
    return sim_align(sim_bytes(t), 64);
}

static void append_lengths(Op *op, const IntArray *array) {
    for (int64_t i = 0; array && i < array->count; i++)
        op->lengths[op->length_count++] = array->values[i];
}

aclnnStatus sim_op_finish_with(const Op *op, SimKind kind, const IntArray *first, const IntArray *second,
                               uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_REQUIRE(workspaceSize && executor, ERR_NULL, "workspaceSize or executor is NULL");
    int64_t lengths = (first ? first->count : 0) + (second ? second->count : 0);
    Op *kept = memcpy(sim_alloc(sizeof *op + (size_t)lengths * sizeof *op->lengths), op, sizeof *op);
    append_lengths(kept, first);
    append_lengths(kept, second);
    kept->workspace_size = LEAST_WORKSPACE + op->scratch;
    for (int i = 0; i < op->count; i++)
        kept->workspace_size += sim_op_staging(op, i);
    *workspaceSize = kept->workspace_size;
    *executor = sim_handle_new(kind, kept);
    return ACL_OK;
}
