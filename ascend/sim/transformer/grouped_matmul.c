// GroupedMatmulV5, which multiplies each group of consecutive rows by its own expert's weight.
// The weights are floats, int8 (W8A8), or int4 with eight in each int32 (W4A8).
// Integer weights may also multiply floats (W8A16 and W4A16).
#include "op.h"

enum { X, WEIGHT, RESULT, SCALE, TOKEN_SCALE, BIAS, ANTI_SCALE, ANTI_OFFSET, LISTS, COUNTS = LISTS };
enum { MOST_GROUPS = 1024, MOST_IN_LAST_DIM = 65535 };
enum { INT4_INPUT_MULTIPLE = 64, MOST_INT4_INPUTS = 18432 };

// One expert's rows, and its weight as a view [n,k].
typedef struct {
    int64_t expert, first, rows;
    Tensor weight;
    bool biased;
} Group;

static void multiply_floats(const Tensor *t, const Group *g) {
    int64_t n = t[RESULT].dims[1], end = g->first + g->rows;
    float *bias = sim_floats((1 + sim_min(g->rows, BAND)) * n), *out = bias + n;
    if (g->biased)
        sim_load(bias, t[BIAS].data, t[BIAS].dtype, g->expert * n, n);
    for (int64_t first = g->first; first < end; first += BAND) {
        int64_t rows = sim_min(BAND, end - first);
        sim_multiply(out, &t[X], first, rows, &g->weight);
        for (int64_t i = 0; g->biased && i < rows * n; i++)
            out[i] += bias[i % n];
        sim_jitter(out, rows * n, t[RESULT].dtype, (uint64_t)(t[X].dims[0] << 24 | first));
        sim_store(t[RESULT].data, t[RESULT].dtype, first * n, out, rows * n);
    }
    free(bias);
}

// CANN's kernel splits x - 8 into two int4 values, and leaves it to the bias to make up for the 8.
// The weight is stored [k,n], and the low half of a byte comes first.
SIM_ALSO_FOR("avx2")
static void multiply_int4(int32_t *restrict sums, const int8_t *x, const uint8_t *w, int64_t n, int64_t k) {
    memset(sums, 0, (size_t)n * sizeof *sums);
    for (int64_t i = 0; i < k; i++, w += n / 2) {
        for (int64_t c = 0; c < n / 2; c++) {
            sums[2 * c] += (int16_t)((x[i] - 8) * (((w[c] & 15) ^ 8) - 8));
            sums[2 * c + 1] += (int16_t)((x[i] - 8) * (((w[c] >> 4) ^ 8) - 8));
        }
    }
}

static void multiply_integers(const Tensor *t, const Group *g) {
    int64_t n = t[RESULT].dims[1], k = t[X].dims[1];
    bool int4 = t[WEIGHT].dtype == ACL_INT32;
    float *scales = sim_floats(3 * n), *bias = scales + n, *row = bias + n;
    int32_t *sums = sim_alloc((size_t)n * sizeof *sums);
    sim_load_scales(scales, &t[SCALE], g->expert * n, n);
    if (int4)
        sim_load(bias, t[BIAS].data, ACL_FLOAT, g->expert * n, n);
    for (int64_t r = g->first; r < g->first + g->rows; r++) {
        const int8_t *x = (const int8_t *)t[X].data + r * k;
        if (int4)
            multiply_int4(sums, x, (const uint8_t *)g->weight.data, n, k);
        else
            sim_multiply_int8(sums, x, &g->weight);
        for (int64_t c = 0; c < n; c++)
            row[c] = ((float)sums[c] * scales[c] + bias[c]) * ((const float *)t[TOKEN_SCALE].data)[r];
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, row, n);
    }
    free(scales);
    free(sums);
}

static aclError multiply_weight_only(const Tensor *t, Group g) {
    int64_t groups = t[ANTI_SCALE].rank == 3 ? t[ANTI_SCALE].dims[1] : 1, n = t[RESULT].dims[1];
    // Groups are documented as symmetric only.
    for (int64_t i = 0; t[ANTI_SCALE].rank == 3 && i < groups * n; i++)
        SIM_REQUIRE(!((const uint16_t *)t[ANTI_OFFSET].data)[g.expert * groups * n + i], ERR_INVALID,
                    "antiquantOffset must be zero with groups");
    g.weight = sim_antiquantize(&t[WEIGHT], &t[ANTI_SCALE], &t[ANTI_OFFSET], g.expert, t[X].dims[1] / groups);
    multiply_floats(t, &g);
    free(g.weight.data);
    return ACL_OK;
}

// As documented, the rows after the last group keep what they held.
static aclError multiply(const Op *op, const Tensor *t) {
    const Tensor *w = &t[WEIGHT];
    Group g = {.weight = {w->dtype, 2, .dims = {w->dims[2], w->dims[1]}, .strides = {w->strides[2], w->strides[1]}}};
    g.biased = op->operands[BIAS].handle;
    for (; g.expert < w->dims[0]; g.expert++, g.first += g.rows) {
        int64_t left = t[X].dims[0] - g.first;
        g.rows = sim_index(&t[COUNTS], g.expert);
        SIM_REQUIRE(g.rows >= 0 && g.rows <= left, ERR_INVALID,
                    "groupList[%" PRId64 "] is %" PRId64 ", but x has %" PRId64 " rows left", g.expert, g.rows, left);
        g.weight.data = w->data + (size_t)g.expert * sim_bytes(&g.weight);
        if (g.rows > 0 && op->operands[ANTI_SCALE].handle)
            SIM_TRY(multiply_weight_only(t, g));
        else if (g.rows > 0)
            (t[X].dtype == ACL_INT8 ? multiply_integers : multiply_floats)(t, &g);
    }
    return ACL_OK;
}

// Checks that an operand is absent if dtypes is 0, and otherwise has one of them, and these dims.
static aclnnStatus check_parameter(const Op *op, int i, unsigned dtypes, const Tensor *dims) {
    const char *name = op->operands[i].name, *weight = sim_dtype_name(op->tensors[WEIGHT].dtype);
    SIM_REQUIRE(!op->operands[i].handle == !dtypes, ERR_INVALID, "%s %s be NULL with %s weights", name,
                dtypes ? "cannot" : "must", weight);
    if (!dtypes)
        return ACL_OK;
    SIM_REQUIRE(1u << op->tensors[i].dtype & dtypes, ERR_INVALID, "%s cannot be %s with %s weights and a %s out", name,
                sim_dtype_name(op->tensors[i].dtype), weight, sim_dtype_name(op->tensors[RESULT].dtype));
    return sim_op_dims(op, i, dims, ERR_INVALID);
}

static aclnnStatus check_antiquantization(const Op *op) {
    const Tensor *t = op->tensors;
    int64_t experts = t[WEIGHT].dims[0], n = t[RESULT].dims[1];
    bool grouped = t[WEIGHT].dtype == ACL_INT32 && t[ANTI_SCALE].rank == 3;
    int64_t groups = grouped ? t[ANTI_SCALE].dims[1] : 1;
    SIM_REQUIRE(t[X].dtype != ACL_FLOAT, ERR_INVALID, "x cannot be float32 with integer weights");
    SIM_REQUIRE(sim_dense_from(&t[WEIGHT], 0), ERR_INVALID, "transposed integer weights are not simulated for floats");
    SIM_REQUIRE(groups > 0 && t[X].dims[1] % groups == 0, ERR_INVALID, "the number of groups must divide k");
    for (int i = ANTI_SCALE; i <= ANTI_OFFSET; i++)
        SIM_TRY(check_parameter(op, i, 1u << t[X].dtype, grouped ? DIMS(experts, groups, n) : DIMS(experts, n)));
    return ACL_OK;
}

static aclnnStatus check_quantization(const Op *op) {
    const Tensor *t = op->tensors;
    int64_t experts = t[WEIGHT].dims[0], m = t[X].dims[0], k = t[X].dims[1], n = t[RESULT].dims[1];
    bool floats = 1u << t[WEIGHT].dtype & FLOATS, weight_only = !floats && t[X].dtype != ACL_INT8;
    for (int i = ANTI_SCALE; i <= ANTI_OFFSET && !weight_only; i++)
        SIM_TRY(check_parameter(op, i, 0, NULL));
    if (floats || weight_only) {
        SIM_TRY(floats ? sim_op_dtype(op, WEIGHT, X) : check_antiquantization(op));
        for (int i = SCALE; i <= TOKEN_SCALE; i++)
            SIM_TRY(check_parameter(op, i, 0, NULL));
        if (op->operands[BIAS].handle)
            SIM_TRY(check_parameter(op, BIAS, t[X].dtype == ACL_FLOAT16 ? DTYPE(FLOAT16) : DTYPE(FLOAT),
                                    DIMS(experts, n)));
        return sim_op_dtype(op, RESULT, X);
    }
    SIM_REQUIRE(t[RESULT].dtype != ACL_FLOAT, ERR_INVALID, "an int8 x is simulated only with a 16-bit out");
    SIM_TRY(check_parameter(op, TOKEN_SCALE, DTYPE(FLOAT), DIMS(m)));
    if (t[WEIGHT].dtype == ACL_INT8) {
        SIM_TRY(check_parameter(op, BIAS, 0, NULL));
        return check_parameter(op, SCALE, t[RESULT].dtype == ACL_BF16 ? DTYPE(BF16) : DTYPE(FLOAT), DIMS(experts, n));
    }
    SIM_REQUIRE(sim_dense_from(&t[WEIGHT], 0), ERR_INVALID, "an int4 weight cannot be transposed");
    SIM_REQUIRE(k % INT4_INPUT_MULTIPLE == 0 && k <= MOST_INT4_INPUTS, ERR_TILING,
                "k is %" PRId64 ", but int4 weights need a multiple of %d, up to %d", k, INT4_INPUT_MULTIPLE,
                MOST_INT4_INPUTS);
    SIM_TRY(check_parameter(op, BIAS, DTYPE(FLOAT), DIMS(experts, n)));
    return check_parameter(op, SCALE, DTYPE(UINT64), DIMS(experts, 1, n));
}

static aclnnStatus check_shapes(const Op *op) {
    const Tensor *x = &op->tensors[X], *w = &op->tensors[WEIGHT];
    SIM_REQUIRE(x->rank == 2 && w->rank == 3 && x->dims[1] == w->dims[1], ERR_INVALID,
                "x is %s and weight is %s, but they must be [m,k] and [groups,k,n]", sim_shape(x).text,
                sim_shape(w).text);
    Tensor transposed = *w;
    sim_move_last(&transposed, 1);
    // CANN would copy the whole of any other weight in every call.
    SIM_REQUIRE(sim_dense_from(w, 0) || sim_dense_from(&transposed, 0), ERR_INVALID,
                "weight must be contiguous, or the transpose of that in its last two dims");
    SIM_REQUIRE(x->strides[1] == 1 || sim_dense_from(x, 0), ERR_INVALID, "x cannot be transposed");
    int64_t n = sim_outputs(w);
    SIM_REQUIRE(x->dims[1] <= MOST_IN_LAST_DIM && (n <= MOST_IN_LAST_DIM || !sim_dense_from(w, 0)), ERR_INVALID,
                "the last dims of x and weight must be at most %d", MOST_IN_LAST_DIM);
    SIM_REQUIRE(w->dims[0] >= 1 && w->dims[0] <= MOST_GROUPS, ERR_INVALID,
                "there are %" PRId64 " groups, but must be from 1 to %d", w->dims[0], MOST_GROUPS);
    SIM_TRY(sim_op_dims(op, COUNTS, DIMS(w->dims[0]), ERR_INVALID));
    return sim_op_dims(op, RESULT, DIMS(x->dims[0], n), ERR_INVALID);
}

aclnnStatus aclnnGroupedMatmulV5GetWorkspaceSize(
    const aclTensorList *x, const aclTensorList *weight, const aclTensorList *bias, const aclTensorList *scale,
    const aclTensorList *offset, const aclTensorList *antiquantScale, const aclTensorList *antiquantOffset,
    const aclTensorList *perTokenScale, const aclTensor *groupList, const aclTensorList *activationInput,
    const aclTensorList *activationQuantScale, const aclTensorList *activationQuantOffset, int64_t splitItem,
    int64_t groupType, int64_t groupListType, int64_t actType, aclIntArray *tuningConfig, aclTensorList *out,
    aclTensorList *activationFeatureOut, aclTensorList *dynQuantScaleOut, uint64_t *workspaceSize,
    aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true};
    const aclTensorList *lists[LISTS] = {x, weight, out, scale, perTokenScale, bias, antiquantScale, antiquantOffset};
    Operand operands[] = {{"x", NULL, IN, FLOATS | DTYPE(INT8)},
                          {"weight", NULL, IN | STRIDED, FLOATS | DTYPE(INT8) | DTYPE(INT32)},
                          {"out", NULL, OUT | DENSE, FLOATS},
                          {"scale", NULL, IN | OPTIONAL, ANY_DTYPE},
                          {"perTokenScale", NULL, IN | OPTIONAL, ANY_DTYPE},
                          {"bias", NULL, IN | OPTIONAL, ANY_DTYPE},
                          {"antiquantScale", NULL, IN | OPTIONAL, ANY_DTYPE},
                          {"antiquantOffset", NULL, IN | OPTIONAL, ANY_DTYPE},
                          {"groupList", groupList, IN, DTYPE(INT64)}};
    for (int i = 0; i < LISTS; i++)
        if (lists[i] || !(operands[i].use & OPTIONAL))
            SIM_TRY(sim_op_only_tensor(&op, operands[i].name, lists[i], ERR_INVALID, &operands[i].handle));
    SIM_TRY(sim_op_begin(&op, "aclnnGroupedMatmulV5", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!activationInput && !activationQuantScale && !activationQuantOffset && !activationFeatureOut &&
                    !dynQuantScaleOut,
                ERR_INVALID, "the activation's lists and dynQuantScaleOut must be NULL");
    SIM_REQUIRE(!offset && !tuningConfig, ERR_INVALID, "offsets and tuningConfig are not simulated");
    SIM_REQUIRE(splitItem == 2 || splitItem == 3, ERR_INVALID, "splitItem must be 2 or 3 for one out");
    SIM_REQUIRE(groupType == 0 && groupListType == 1 && actType == 0, ERR_INVALID,
                "only groupType 0, groupListType 1 and actType 0 are simulated");
    SIM_TRY(check_shapes(&op));
    SIM_TRY(check_quantization(&op));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnGroupedMatmulV5)
