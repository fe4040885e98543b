// What the operators share that apply a function to each element.
#include "op.h"

enum { X, RESULT };

static aclError map(const Op *op, const Tensor *t) {
    int64_t n = sim_elements(&t[X]);
    float *values = sim_floats(n);
    sim_load(values, t[X].data, t[X].dtype, 0, n);
    for (int64_t i = 0; i < n; i++)
        values[i] = op->map(op, values[i]);
    sim_round(values, t[X].dtype, n);
    sim_store(t[RESULT].data, t[RESULT].dtype, 0, values, n);
    free(values);
    return ACL_OK;
}

aclnnStatus sim_op_map(Op *op, const char *name, const aclTensor *self, const aclTensor *out) {
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    op->compute = map;
    SIM_TRY(sim_op_begin(op, name, operands, SIM_COUNT(operands)));
    return sim_op_dims(op, RESULT, &op->tensors[X], ERR_INVALID);
}
