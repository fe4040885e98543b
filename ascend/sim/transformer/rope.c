// RopeWithSinCosCache.
#include "op.h"

enum { POSITIONS, QUERY, KEY, CACHE, QUERY_OUT, KEY_OUT };
enum { HEAD_SIZE, NEOX }; // ints

// NeoX style pairs element i with element i + half; the other style pairs neighbours.
static void rotate_head(float *head, const float *cos_sin, int64_t half, bool neox) {
    for (int64_t i = 0; i < half; i++) {
        float *a = neox ? head + i : head + 2 * i, *b = neox ? a + half : a + 1;
        float x = *a, y = *b;
        *a = x * cos_sin[i] - y * cos_sin[half + i];
        *b = y * cos_sin[i] + x * cos_sin[half + i];
    }
}

static aclError rotate(const Op *op, const Tensor *t) {
    const int64_t *positions = (const int64_t *)t[POSITIONS].data;
    int64_t tokens = t[QUERY].dims[0], rotary = t[CACHE].dims[1];
    for (int64_t r = 0; r < tokens; r++)
        SIM_REQUIRE(positions[r] >= 0 && positions[r] < t[CACHE].dims[0], ERR_INVALID,
                    "position %" PRId64 " is outside the cache's %" PRId64 " rows", positions[r], t[CACHE].dims[0]);
    float *cos_sin = sim_floats(rotary + sim_max(t[QUERY].dims[1], t[KEY].dims[1])), *row = cos_sin + rotary;
    for (int64_t r = 0; r < tokens; r++) {
        sim_load(cos_sin, t[CACHE].data, t[CACHE].dtype, positions[r] * rotary, rotary);
        for (int i = 0; i < 2; i++) {
            const Tensor *in = &t[QUERY + i];
            int64_t n = in->dims[1];
            sim_load(row, in->data, in->dtype, r * in->strides[0], n);
            for (int64_t at = 0; at < n; at += op->ints[HEAD_SIZE])
                rotate_head(row + at, cos_sin, rotary / 2, op->ints[NEOX]);
            sim_store(t[QUERY_OUT + i].data, in->dtype, r * n, row, n);
        }
    }
    free(cos_sin);
    return ACL_OK;
}

static aclnnStatus check_shapes(const Op *op) {
    const Tensor *t = op->tensors;
    int64_t head = op->ints[HEAD_SIZE], rotary = t[CACHE].dims[1];
    SIM_REQUIRE(t[QUERY].rank == 2 && t[KEY].rank == 2 && t[CACHE].rank == 2, ERR_INVALID,
                "query, key and cosSinCache must have 2 dims");
    SIM_REQUIRE(t[KEY].dims[0] == t[QUERY].dims[0], ERR_INVALID, "query and key differ in their number of tokens");
    SIM_TRY(sim_op_dims(op, POSITIONS, &(Tensor){.rank = 1, .dims = {t[QUERY].dims[0]}}, ERR_INVALID));
    SIM_REQUIRE(head > 0 && head % 32 == 0 && rotary > 0 && rotary % 32 == 0 && rotary <= head, ERR_TILING,
                "head size %" PRId64 " and rotary size %" PRId64 " must be multiples of 32, the second no larger", head,
                rotary);
    for (int i = QUERY; i <= KEY; i++) {
        // The vendor's kernel is given the stride between tokens, and no other.
        SIM_REQUIRE(sim_dense_from(&t[i], 1), ERR_INVALID, "each row of %s must be contiguous", op->operands[i].name);
        SIM_REQUIRE(t[i].dims[1] % head == 0, ERR_TILING, "%s is %s, which is no whole number of heads",
                    op->operands[i].name, sim_shape(&t[i]).text);
        SIM_TRY(sim_op_dims(op, i - QUERY + QUERY_OUT, &t[i], ERR_INVALID));
    }
    return ACL_OK;
}

// Early operators hold all of a token's heads in a vector core's memory, in several float32 copies. CANN does not check
// that they fit: its tiling code divides by zero.
static aclnnStatus check_room(const Op *op) {
    enum { CORE_BYTES = 196608 };
    const Tensor *t = op->tensors;
    int64_t head = op->ints[HEAD_SIZE], heads = sim_max(t[QUERY].dims[1], t[KEY].dims[1]) / head;
    int64_t head_bytes = 4 * (head + (op->ints[NEOX] ? 8 : 10) * t[CACHE].dims[1]);
    SIM_REQUIRE(sim_release() >= CANN_9_1 || heads * head_bytes <= CORE_BYTES, ERR_TILING,
                "a row has %" PRId64 " heads, and above %" PRId64 " early CANN 8.5 divides by zero", heads,
                CORE_BYTES / head_bytes);
    return ACL_OK;
}

aclnnStatus aclnnRopeWithSinCosCacheGetWorkspaceSize(const aclTensor *positions, const aclTensor *query,
                                                     const aclTensor *key, const aclTensor *cosSinCache,
                                                     const aclIntArray *mropeSection, int64_t headSize, bool neox,
                                                     aclTensor *queryOut, aclTensor *keyOut, uint64_t *workspaceSize,
                                                     aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = rotate, .ints = {[HEAD_SIZE] = headSize, [NEOX] = neox}};
    const Operand operands[] = {
        {"positions", positions, IN | DENSE, DTYPE(INT64)},
        {"query", query, IN | STRIDED, FLOATS},
        {"key", key, IN | STRIDED, FLOATS},
        {"cosSinCache", cosSinCache, IN | STRIDED, FLOATS},
        {"queryOut", queryOut, OUT | DENSE, FLOATS},
        {"keyOut", keyOut, OUT | DENSE, FLOATS},
    };
    SIM_TRY(sim_op_begin(&op, "aclnnRopeWithSinCosCache", operands, SIM_COUNT(operands)));
    sim_op_contiguous(&op, CACHE); // CANN too has its math library do this.
    for (int i = KEY; i <= KEY_OUT; i++)
        SIM_TRY(sim_op_dtype(&op, i, QUERY));
    // The documents allow NULL, but CANN's tiling code reads three entries regardless.
    const IntArray *sections = sim_op_use(&op, SIM_INT_ARRAY, "mropeSection", mropeSection);
    if (!sections)
        return ERR_NULL;
    SIM_REQUIRE(sections->count == 3, ERR_INVALID, "mropeSection needs 3 entries, not %" PRId64, sections->count);
    for (int64_t i = 0; i < sections->count; i++)
        SIM_REQUIRE(sections->values[i] == 0, ERR_INVALID, "multimodal sections are not simulated");
    SIM_TRY(check_shapes(&op));
    SIM_TRY(check_room(&op));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnRopeWithSinCosCache)
