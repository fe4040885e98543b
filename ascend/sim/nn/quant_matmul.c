// QuantMatmulV5 and QuantMatmulWeightNz on int8 matrices, with a scale for each output and perhaps one for each token.
#include "op.h"

enum { X1, X2, X2_SCALE, RESULT, X1_SCALE, BIAS };
enum { MOST_IN_LAST_DIM = 65535, TILE_ROWS = 16, TILE_COLS = 32 };

// An int32 bias is added before the scales, and any other after them.
static aclError multiply(const Op *op, const Tensor *t) {
    int64_t m = t[X1].dims[0], n = t[X2].dims[0];
    bool biased = op->operands[BIAS].handle, early = biased && t[BIAS].dtype == ACL_INT32;
    float *scales = sim_floats(3 * n), *late = scales + n, *row = late + n;
    int32_t *sums = sim_alloc((size_t)n * sizeof *sums);
    sim_load_scales(scales, &t[X2_SCALE], 0, n);
    if (biased && !early)
        sim_load(late, t[BIAS].data, t[BIAS].dtype, 0, n);
    for (int64_t r = 0; r < m; r++) {
        float token = op->operands[X1_SCALE].handle ? ((const float *)t[X1_SCALE].data)[r] : 1;
        sim_multiply_int8(sums, (const int8_t *)t[X1].data + r * t[X1].dims[1], &t[X2]);
        for (int64_t c = 0; c < n; c++) {
            int64_t sum = (int64_t)sums[c] + (early ? ((const int32_t *)t[BIAS].data)[c] : 0);
            row[c] = (float)sum * scales[c] * token + late[c];
        }
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, row, n);
    }
    free(scales);
    free(sums);
    return ACL_OK;
}

// x2 is [k/32,n/16,16,32], with both quotients rounded up.
static aclError multiply_tiled(const Op *op, const Tensor *t) {
    int64_t k = t[X1].dims[1], n = t[RESULT].dims[1], padded = t[X2].dims[1] * TILE_ROWS;
    Tensor plain[BIAS + 1];
    memcpy(plain, t, sizeof plain);
    plain[X2] = (Tensor){.dtype = ACL_INT8, .rank = 2, .dims = {n, k}, .data = sim_alloc((size_t)(n * k))};
    sim_make_dense(&plain[X2]);
    for (int64_t col = 0; col < k; col += TILE_COLS)
        for (int64_t row = 0; row < n; row++)
            memcpy(plain[X2].data + row * k + col, t[X2].data + col * padded + row * TILE_COLS,
                   (size_t)sim_min(TILE_COLS, k - col));
    aclError code = multiply(op, plain);
    free(plain[X2].data);
    return code;
}

// Replaces x2's view by its storage.
static aclnnStatus check_tiles(Op *op, bool transposeX2) {
    Tensor *x2 = &op->tensors[X2];
    SIM_REQUIRE(transposeX2 && x2->offset == 0, ERR_INVALID, "format NZ is simulated only transposed, and whole");
    int64_t n1 = sim_ceil_div(x2->dims[0], TILE_ROWS), k1 = sim_ceil_div(x2->dims[1], TILE_COLS);
    Tensor tiles = {.dtype = ACL_INT8, .rank = 4, .dims = {k1, n1, TILE_ROWS, TILE_COLS}, .base = x2->base};
    SIM_REQUIRE(x2->tiled == sim_elements(&tiles), ERR_INVALID, "the storage of x2 must be %s", sim_shape(&tiles).text);
    sim_make_dense(&tiles);
    *x2 = tiles;
    op->compute = multiply_tiled;
    return ACL_OK;
}

// The rows of the documented table that have int8 inputs and a 16-bit result.
static aclnnStatus check_dtypes(const Op *op) {
    aclDataType out = op->tensors[RESULT].dtype, scale = op->tensors[X2_SCALE].dtype, bias = op->tensors[BIAS].dtype;
    unsigned scales = DTYPE(FLOAT) | DTYPE(BF16), biases = DTYPE(INT32) | DTYPE(FLOAT) | 1u << out;
    if (out == ACL_FLOAT16 && op->operands[X1_SCALE].handle) {
        scales = DTYPE(FLOAT);
    } else if (out == ACL_FLOAT16) {
        scales = PACKED_SCALES;
        biases = DTYPE(INT32);
    }
    const char *with = op->operands[X1_SCALE].handle ? "with" : "without";
    SIM_REQUIRE(1u << scale & scales, ERR_INVALID, "x2Scale cannot be %s for a %s out %s x1Scale",
                sim_dtype_name(scale), sim_dtype_name(out), with);
    SIM_REQUIRE(!op->operands[BIAS].handle || 1u << bias & biases, ERR_INVALID,
                "bias cannot be %s for a %s out %s x1Scale", sim_dtype_name(bias), sim_dtype_name(out), with);
    return ACL_OK;
}

// Leaves x2 as [n,k].
static aclnnStatus check_shapes(Op *op, bool transposeX2) {
    Tensor *x1 = &op->tensors[X1], *x2 = &op->tensors[X2];
    SIM_REQUIRE(x1->rank == 2 && x2->rank == 2 && sim_elements(x1) && sim_elements(x2), ERR_INVALID,
                "x1 and x2 must be matrices, and not empty");
    SIM_REQUIRE(x1->dims[1] <= MOST_IN_LAST_DIM && x2->dims[1] <= MOST_IN_LAST_DIM, ERR_INVALID,
                "the last dims of x1 and x2 must be at most %d", MOST_IN_LAST_DIM);
    if (!transposeX2)
        sim_move_last(x2, 0);
    SIM_REQUIRE(x1->dims[1] == x2->dims[1], ERR_INVALID, "k is %" PRId64 " in x1, but %" PRId64 " in x2", x1->dims[1],
                x2->dims[1]);
    const Tensor tokens = {.rank = 1, .dims = {x1->dims[0]}}, outputs = {.rank = 1, .dims = {x2->dims[0]}};
    SIM_TRY(sim_op_dims(op, X2_SCALE, &outputs, ERR_INVALID));
    if (op->operands[X1_SCALE].handle)
        SIM_TRY(sim_op_dims(op, X1_SCALE, &tokens, ERR_INVALID));
    if (op->operands[BIAS].handle)
        SIM_TRY(sim_op_dims(op, BIAS, &outputs, ERR_INVALID));
    return sim_op_dims(op, RESULT, &(Tensor){.rank = 2, .dims = {x1->dims[0], x2->dims[0]}}, ERR_INVALID);
}

#define PARAMETERS                                                                                               \
    const aclTensor *x1, const aclTensor *x2, const aclTensor *x1Scale, const aclTensor *x2Scale,                \
        const aclTensor *yScale, const aclTensor *x1Offset, const aclTensor *x2Offset, const aclTensor *yOffset, \
        const aclTensor *bias, bool transposeX1, bool transposeX2, int64_t groupSize, aclTensor *out,            \
        uint64_t *workspaceSize, aclOpExecutor **executor
#define ARGUMENTS                                                                                                   \
    x1, x2, x1Scale, x2Scale, yScale, x1Offset, x2Offset, yOffset, bias, transposeX1, transposeX2, groupSize, out, \
        workspaceSize, executor

static aclnnStatus plan(const char *name, unsigned format, PARAMETERS) {
    Op op = {.compute = multiply, .cube = true};
    const Operand operands[] = {{"x1", x1, IN | DENSE, DTYPE(INT8)},
                                {"x2", x2, IN | DENSE | format, DTYPE(INT8)},
                                {"x2Scale", x2Scale, IN | DENSE, PACKED_SCALES | DTYPE(FLOAT) | DTYPE(BF16)},
                                {"out", out, OUT | DENSE, HALVES},
                                {"x1Scale", x1Scale, IN | DENSE | OPTIONAL, DTYPE(FLOAT)},
                                {"bias", bias, IN | DENSE | OPTIONAL, FLOATS | DTYPE(INT32)}};
    SIM_TRY(sim_op_begin(&op, name, operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!yScale && !x1Offset && !x2Offset && !yOffset, ERR_INVALID, "yScale and the offsets must be NULL");
    SIM_REQUIRE(!transposeX1 && groupSize == 0, ERR_INVALID, "transposeX1 and groups are not simulated");
    SIM_TRY(check_dtypes(&op));
    SIM_TRY(check_shapes(&op, transposeX2));
    if (format == TILED)
        SIM_TRY(check_tiles(&op, transposeX2));
    return sim_op_finish(&op, workspaceSize, executor);
}

aclnnStatus aclnnQuantMatmulV5GetWorkspaceSize(PARAMETERS) {
    SIM_ENTER();
    return plan("aclnnQuantMatmulV5", 0, ARGUMENTS);
}
SIM_PHASE_2(aclnnQuantMatmulV5)

aclnnStatus aclnnQuantMatmulWeightNzGetWorkspaceSize(PARAMETERS) {
    SIM_ENTER();
    return plan("aclnnQuantMatmulWeightNz", TILED, ARGUMENTS);
}
SIM_PHASE_2(aclnnQuantMatmulWeightNz)
