// The two attention operators.
#include "harness.h"

enum { D = 64, BLOCK = 128, MASK = 2048 };

typedef struct {
    aclTensor *query, *key, *value, *mask, *table, *out, *pse, *sinks;
    aclIntArray *tokens, *keys;
    int64_t heads, kv_heads, sparse, precise, block, pre, next;
    double scale;
    char *layout;
} Call;

static aclnnStatus plan_fused(Call c, bool most) {
    return (most ? aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize
                 : aclnnFusedInferAttentionScoreV3GetWorkspaceSize)(
        c.query, list_of(c.key), list_of(c.value), c.pse, c.mask, c.tokens, c.keys, NULL, NULL, NULL, NULL, NULL, NULL,
        NULL, c.table, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, c.heads, c.scale,
        c.pre, c.next, c.layout, c.kv_heads, c.sparse, c.precise, c.block, 0, false, 0, 0, c.out, NULL,
        &workspace_size, &executor);
}

static aclnnStatus fused(Call c) { return plan_fused(c, false); }

static aclnnStatus fused_v4(Call c) {
    return PLAN(aclnnFusedInferAttentionScoreV4, c.query, list_of(c.key), list_of(c.value), c.pse, c.mask, c.tokens,
                c.keys, NULL, NULL, NULL, NULL, NULL, NULL, NULL, c.table, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
                NULL, NULL, NULL, NULL, NULL, NULL, c.sinks, c.heads, c.scale, c.pre, c.next, c.layout, c.kv_heads,
                c.sparse, c.precise, c.block, 0, false, 0, 0, 0, c.out, NULL);
}

static void run_fused(Call c) {
    OK(fused(c));
    OK(LAUNCH(aclnnFusedInferAttentionScoreV3));
}

static aclnnStatus decode(Call c) {
    return PLAN(aclnnIncreFlashAttentionV4, c.query, list_of(c.key), list_of(c.value), c.pse, c.mask, c.keys, NULL,
                NULL, NULL, NULL, NULL, NULL, NULL, c.table, NULL, c.heads, c.scale, c.layout, c.kv_heads, c.block,
                c.precise, c.out);
}

static aclTensor *causal_mask(void) {
    aclTensor *mask = blank(ACL_INT8, INTS(MASK, MASK));
    OK(aclrtMemset(address_of(mask), MASK * MASK, 1, MASK * MASK));
    for (size_t row = 0; row < MASK; row++)
        CHECK(aclrtMemset(address_of(mask) + row * MASK, MASK, 0, row + 1) == ACL_OK);
    return mask;
}

static aclTensor *halves(Ints dims) { return blank(ACL_FLOAT16, dims); }

static void fill_head(aclTensor *t, int64_t head, double value) {
    for (int i = 0; i < D; i++)
        put(t, head * D + i, VALUES(value));
}

// Two new tokens after one cached, in block 1. With the scale, the three keys have weights 1, 3 and 9.
static Call small_call(void) {
    Call c = {
        .query = tensor(ACL_FLOAT16, INTS(2, 1, D), VALUES(1)),
        .key = halves(INTS(2, BLOCK, D)),
        .value = halves(INTS(2, BLOCK, D)),
        .mask = causal_mask(),
        .table = tensor(ACL_INT32, INTS(1, 4), VALUES(1, -1, -1, -1)),
        .out = halves(INTS(2, 1, D)),
        .tokens = int_array(INTS(2)),
        .keys = int_array(INTS(3)),
        .heads = 1,
        .sparse = 3,
        .block = BLOCK,
        .scale = log(3) / D,
        .layout = "TND",
    };
    for (int j = 0; j < 3; j++) {
        fill_head(c.key, BLOCK + j, j);
        fill_head(c.value, BLOCK + j, (double[]){1, 5, 4 + 13}[j]);
    }
    return c;
}

TEST(fused_attention_aligns_the_causal_diagonal_bottom_right) {
    Call c = small_call();
    run_fused(c);
    OK(sync_stream());
    CHECK(element(c.out, 0) == 4 && element(c.out, 2 * D - 1) == 13); // (1+15)/4 and (1+15+153)/13
    c.mask = NULL, c.sparse = 0;
    run_fused(c);
    EXPECT(c.out, 0, 13);
    c.keys = int_array(INTS(4)); // one more than was written
    run_fused(c);
    EXPECT(c.out, 0, NAN);
}

// A batch of a decode, a prefill and a chunk that crosses blocks, with grouped heads.
enum { HEADS = 6, KV_HEADS = 2, SEQUENCES = 3 };
static const int token_counts[SEQUENCES] = {1, 3, 2}, key_counts[SEQUENCES] = {20, 3, 129};
static const int blocks[SEQUENCES][2] = {{2}, {0}, {3, 1}};

typedef enum { PAGED, PAGED_BY_HEAD, UNPAGED } CacheForm;

// Eighths from -1 to 1, which both 16-bit types hold exactly.
static double pattern(int what, int sequence, int position, int head, int i) {
    uint32_t x = (uint32_t)((((what * 3 + sequence) * 256 + position) * 8 + head) * 256 + i) * 2654435761u;
    return ((int)((x ^ x >> 15) * 2246822519u >> 28) - 8) / 8.0;
}

static void put_pattern(aclTensor *t, int64_t row, int d, int what, int sequence, int position, int head) {
    double values[128];
    for (int i = 0; i < d; i++)
        values[i] = pattern(what, sequence, position, head, i);
    put(t, row * d, (Values){(size_t)d, values});
}

static aclTensor *cache(int what, CacheForm form, aclDataType dtype, int d) {
    aclTensor *t = blank(dtype, form == PAGED           ? INTS(4, BLOCK, KV_HEADS * d)
                                : form == PAGED_BY_HEAD ? INTS(4, KV_HEADS, BLOCK, d)
                                                        : INTS(152, KV_HEADS, d));
    for (int s = 0, flat = 0; s < SEQUENCES; s++) {
        for (int j = 0; j < key_counts[s]; j++, flat++) {
            int block = blocks[s][j / BLOCK];
            for (int h = 0; h < KV_HEADS; h++) {
                int row = form == PAGED           ? (block * BLOCK + j % BLOCK) * KV_HEADS + h
                          : form == PAGED_BY_HEAD ? (block * KV_HEADS + h) * BLOCK + j % BLOCK
                                                  : flat * KV_HEADS + h;
                put_pattern(t, row, d, what, s, j, h);
            }
        }
    }
    return t;
}

// The definition, for the query at one position.
static void reference(double *out, int d, int s, int position, int head) {
    double total = 0;
    int kv_head = head / (HEADS / KV_HEADS);
    for (int j = 0; j <= position; j++) {
        double score = 0;
        for (int i = 0; i < d; i++)
            score += pattern(0, s, position, head, i) * pattern(1, s, j, kv_head, i);
        total += exp(score / 2);
        for (int i = 0; i < d; i++)
            out[i] += exp(score / 2) * pattern(2, s, j, kv_head, i);
    }
    for (int i = 0; i < d; i++)
        out[i] /= total;
}

static Call batch_call(CacheForm form, aclDataType dtype, Ints shape, int d, bool decoding, double *want) {
    Call c = {
        .query = blank(dtype, shape),
        .key = cache(1, form, dtype, d),
        .value = cache(2, form, dtype, d),
        .table = form == UNPAGED ? NULL : tensor(ACL_INT32, INTS(3, 2), VALUES(2, -1, 0, -1, 3, 1)),
        .out = blank(dtype, shape),
        .tokens = int_array(INTS(1, 4, 6)),
        .keys = int_array(form == UNPAGED ? INTS(20, 23, 152) : INTS(20, 3, 129)),
        .heads = HEADS,
        .kv_heads = KV_HEADS,
        .block = BLOCK,
        .scale = 0.5,
    };
    for (int s = 0, row = 0; s < SEQUENCES; s++) {
        for (int position = key_counts[s] - (decoding ? 1 : token_counts[s]); position < key_counts[s]; position++) {
            for (int head = 0; head < HEADS; head++, row++) {
                put_pattern(c.query, row, d, 0, s, position, head);
                reference(want + row * d, d, s, position, head);
            }
        }
    }
    return c;
}

// Half of the last place below 1, and a little for the float32 sums.
static double tolerance(aclDataType dtype) { return (dtype == ACL_BF16 ? 0x1p-9 : 0x1p-12) + 1e-5; }

TEST(fused_attention_matches_the_definition_on_a_mixed_batch) {
    for (CacheForm form = PAGED; form <= UNPAGED; form++) {
        aclDataType dtype = form == PAGED ? ACL_BF16 : ACL_FLOAT16;
        int d = form == PAGED_BY_HEAD ? 128 : 64;
        double want[6 * HEADS * 128] = {0};
        Call c = batch_call(form, dtype, INTS(6, HEADS, d), d, false, want);
        c.layout = "TND", c.sparse = 3, c.mask = causal_mask();
        run_fused(c);
        expect(c.out, tolerance(dtype), (Values){(size_t)(6 * HEADS * d), want}, __FILE__, __LINE__);
    }
}

TEST(decode_attention_matches_the_definition_in_each_layout) {
    const struct {
        char *layout;
        Ints shape;
        int d;
        CacheForm form;
    } cases[] = {
        {"BSH", INTS(3, 1, HEADS * 128), 128, PAGED},
        {"BSND", INTS(3, 1, HEADS, 24), 24, PAGED},
        {"BNSD", INTS(3, HEADS, 1, 64), 64, PAGED_BY_HEAD},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        double want[3 * HEADS * 128] = {0};
        Call c = batch_call(cases[i].form, ACL_FLOAT16, cases[i].shape, cases[i].d, true, want);
        c.layout = cases[i].layout;
        OK(decode(c));
        OK(LAUNCH(aclnnIncreFlashAttentionV4));
        expect(c.out, tolerance(ACL_FLOAT16), (Values){(size_t)(3 * HEADS * cases[i].d), want}, __FILE__, __LINE__);
    }
}

// Plans the good call with some fields changed, and expects a refusal.
#define BREAKING(plan, code, text, ...) (c = good, __VA_ARGS__, REFUSED(code, text, plan(c)))

TEST(fused_attention_keeps_its_limits) {
    Call good = small_call(), c;
    BREAKING(fused, 161001, "query is NULL", c.query = NULL);
    BREAKING(fused, 161002, "query cannot be float32", c.query = blank(ACL_FLOAT, INTS(2, 1, D)));
    BREAKING(fused, 161002, "key is bfloat16", c.key = blank(ACL_BF16, INTS(2, BLOCK, D)));
    BREAKING(fused, 161002, "blockTable cannot be int64", c.table = blank(ACL_INT64, INTS(1, 4)));
    BREAKING(fused, 161002, "query must be contiguous", c.query = view(c.key, INTS(2, 1, D), INTS(2 * D, D, 1), 0));
    BREAKING(fused, 561002, "only layouts TND and BSH", c.layout = "BNSD");
    BREAKING(fused, 561002, "not simulated; pass NULL", c.pse = c.query);
    BREAKING(fused, 561002, "attentionOut is [2,64]", c.out = halves(INTS(2, D)));
    BREAKING(fused, 561002, "value is [1,128,64]", c.value = halves(INTS(1, BLOCK, D)));
    BREAKING(fused, 561002, "head size is 80", c.query = c.out = halves(INTS(2, 1, 80)));
    BREAKING(fused, 561002, "T at most", c.query = c.out = halves(INTS((1 << 20) + 1, 1, D)));
    BREAKING(fused, 561002, "must be [T,2,D]", c.heads = 2);
    BREAKING(fused, 561002, "1 to 64 times", c.heads = 3, c.kv_heads = 2);
    BREAKING(fused, 561002, "1 to 64 times", c.heads = 65, c.kv_heads = 1);
    BREAKING(fused, 561002, "innerPrecise", c.query = c.out = halves(INTS(2, 2, D)), c.heads = 2, c.kv_heads = 1,
             c.precise = 1);
    BREAKING(fused, 561002, "sparseMode 3 or 4 with a mask", c.mask = NULL);
    BREAKING(fused, 561002, "sparseMode 3 or 4 with a mask", c.sparse = 0);
    BREAKING(fused, 561002, "must be [2048,2048]", c.mask = blank(ACL_INT8, INTS(2, 3)));
    BREAKING(fused, 561002, "nextTokens 0", c.sparse = 4, c.next = 1);
    BREAKING(fused, 561002, "blockSize is 16", c.block = 16);
    BREAKING(fused, 561002, "must be [2,512,64]", c.block = 512);
    BREAKING(fused, 561002, "must be [2,1,128,64]", c.key = c.value = halves(INTS(2, BLOCK, 1, D)));
}

TEST(fused_attention_checks_its_lengths) {
    static const int64_t many[4097];
    Call good = small_call(), c;
    aclTensor *two_rows = blank(ACL_INT32, INTS(2, 4));
    BREAKING(fused, 561002, "actualSeqLengthsKv is NULL", c.keys = NULL);
    BREAKING(fused, 561002, "same number", c.tokens = int_array(INTS(0, 2)));
    BREAKING(fused, 561002, "from 1 to 4096", c.tokens = c.keys = int_array((Ints){4097, many}));
    BREAKING(fused, 561002, "a row for each", c.table = two_rows);
    BREAKING(fused, 561002, "end at 2, not 1", c.table = two_rows, c.tokens = c.keys = int_array(INTS(1, 1)));
    BREAKING(fused, 561002, "entry 1 falls", c.table = two_rows, c.tokens = c.keys = int_array(INTS(3, 2)));
    BREAKING(fused, 561002, "2 queries, but only 1 keys", c.keys = int_array(INTS(1)));
    BREAKING(fused, 561002, "room for 0 to 512", c.keys = int_array(INTS(513)));
    BREAKING(fused, 561002, "take 3 blocks, a shared one counted each time", c.table = two_rows,
             c.tokens = int_array(INTS(1, 2)), c.keys = int_array(INTS(129, 1)));
}

TEST(a_wrong_block_or_mask_faults_at_the_sync) {
    Call c = small_call();
    put(c.table, 0, VALUES(2));
    run_fused(c);
    REFUSED(507015, "names block 2 of a cache of 2", sync_stream());
    put(c.table, 0, VALUES(1));
    put(c.mask, 0, VALUES(1));
    run_fused(c);
    REFUSED(507015, "row 0 of attenMask", sync_stream());
}

TEST(the_workspace_grows_with_the_kv_length_up_to_the_maximum) {
    Call c = small_call();
    c.key = c.value = halves(INTS(4, BLOCK, D));
    OK(plan_fused(c, true));
    uint64_t most = workspace_size, previous = 0;
    REFUSED(161002, "GetMaxWorkspaceSize", LAUNCH(aclnnFusedInferAttentionScoreV3));
    OK(aclSetAclOpExecutorRepeatable(executor));
    OK(aclDestroyAclOpExecutor(executor));
    for (int64_t length = BLOCK; length <= 4 * BLOCK; length += BLOCK) {
        c.keys = int_array(INTS(length));
        OK(fused(c));
        OK(aclDestroyAclOpExecutor(executor));
        CHECK(workspace_size > previous && workspace_size <= most);
        previous = workspace_size;
    }
}

TEST(a_graph_keeps_its_lengths_until_they_are_updated) {
    Call c = small_call();
    aclmdlRI graph;
    aclrtTaskGrp group;
    c.mask = NULL, c.sparse = 0, c.keys = int_array(INTS(2));
    OK(aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    OK(aclmdlRICaptureTaskGrpBegin(stream));
    run_fused(c);
    OK(aclmdlRICaptureTaskGrpEnd(stream, &group));
    OK(aclmdlRICaptureEnd(stream, &graph));
    OK(aclmdlRIExecuteAsync(graph, stream));
    EXPECT(c.out, 0, 4);
    c.keys = int_array(INTS(3));
    OK(aclmdlRICaptureTaskUpdateBegin(stream, group));
    run_fused(c);
    OK(aclmdlRICaptureTaskUpdateEnd(stream));
    OK(aclmdlRIExecuteAsync(graph, stream));
    EXPECT(c.out, 0, 13);
    OK(aclmdlRIDestroy(graph));
}

TEST(decode_attention_keeps_its_limits) {
    Call good = small_call(), c;
    good.query = tensor(ACL_FLOAT16, INTS(1, 1, D), VALUES(1)), good.out = halves(INTS(1, 1, D));
    good.layout = "BSH", good.mask = NULL;
    OK(decode(good));
    OK(LAUNCH(aclnnIncreFlashAttentionV4));
    EXPECT(good.out, 0, 13);
    BREAKING(decode, 561002, "not BSH, BSND or BNSD", c.layout = "TND");
    BREAKING(decode, 561002, "must be [1,1,64]", c.query = c.out = halves(INTS(1, 2, D)));
    BREAKING(decode, 561002, "at most 512", c.query = c.out = halves(INTS(1, 1, 528)));
    BREAKING(decode, 561002, "from 1 to 256", c.heads = 257);
    BREAKING(decode, 561002, "multiple of 16 up to 512", c.block = 24);
    BREAKING(decode, 561002, "multiple of 16 up to 512", c.block = 1024);
    BREAKING(decode, 561002, "innerPrecise", c.precise = 2);
    BREAKING(decode, 561002, "only a block table", c.table = NULL);
    BREAKING(decode, 561002, "must be [2,128,64]", c.key = c.value = halves(INTS(2, 1, BLOCK, D)));
    BREAKING(decode, 561002, "actualSeqLengths is NULL", c.keys = NULL);
    BREAKING(decode, 561002, "2 entries for 1", c.keys = int_array(INTS(1, 1)));
    BREAKING(decode, 561002, "take 3 blocks", c.keys = int_array(INTS(257)));
    BREAKING(decode, 561002, "above 65535", c.heads = 256, c.query = c.out = halves(INTS(1, 1, 65536)),
             c.key = c.value = halves(INTS(1, BLOCK, 65536)));
}

TEST(a_band_has_pre_tokens_and_the_query_itself) {
    Call c = small_call();
    c.sparse = 4, c.pre = 1;
    run_fused(c);
    OK(sync_stream());
    CHECK(element(c.out, 0) == 4 && element(c.out, D) == 14); // (1+15)/4 and (15+153)/12
    restart_with("BELAY_SIM_BAND_EXTRA", "0");
    c = small_call();
    c.sparse = 4, c.pre = 1;
    run_fused(c);
    OK(sync_stream());
    CHECK(element(c.out, 0) == 5 && element(c.out, D) == 17);
}

TEST(a_sink_takes_its_share_of_the_weight) {
    Call good = small_call(), c;
    good.query = tensor(ACL_BF16, INTS(2, 1, D), VALUES(0)), good.out = blank(ACL_BF16, INTS(2, 1, D));
    good.key = good.value = tensor(ACL_BF16, INTS(2, BLOCK, D), VALUES(12));
    good.sinks = tensor(ACL_BF16, INTS(1), VALUES(0));
    OK(fused_v4(good));
    OK(LAUNCH(aclnnFusedInferAttentionScoreV4));
    OK(sync_stream());
    CHECK(element(good.out, 0) == 8 && element(good.out, D) == 9); // 24/3 and 36/4
    BREAKING(fused_v4, 161002, "learnableSink cannot be float16", c.sinks = halves(INTS(1)));
    BREAKING(fused_v4, 161002, "learnableSink is bfloat16", c = small_call(), c.sinks = good.sinks);
    BREAKING(fused_v4, 561002, "learnableSink is [2]", c.sinks = blank(ACL_BF16, INTS(2)));
    BREAKING(fused_v4, 561002, "heads of 64 or 128", c.query = c.out = blank(ACL_BF16, INTS(2, 1, 192)),
             c.key = c.value = blank(ACL_BF16, INTS(2, BLOCK, 192)));
    BREAKING(fused_v4, 561002, "needs layout TND", c.layout = "BSH", c.tokens = NULL,
             c.query = c.out = blank(ACL_BF16, INTS(1, 2, D)));
}

TEST(layout_bsh_has_a_band_only_with_several_queries) {
    Call good = small_call(), c;
    good.layout = "BSH", good.tokens = NULL, good.sparse = 4, good.pre = 1;
    good.query = tensor(ACL_FLOAT16, INTS(1, 2, D), VALUES(1)), good.out = halves(INTS(1, 2, D));
    run_fused(good);
    OK(sync_stream());
    CHECK(element(good.out, 0) == 4 && element(good.out, D) == 14);
    BREAKING(fused, 561002, "2 queries, but only 1 keys", c.keys = int_array(INTS(1)));
    BREAKING(fused, 561002, "2 entries for 1", c.keys = int_array(INTS(3, 3)));
    BREAKING(fused, 561002, "only with a block table", c.table = NULL);

    good.query = tensor(ACL_FLOAT16, INTS(1, 1, D), VALUES(1)), good.out = halves(INTS(1, 1, D));
    BREAKING(fused, 561002, "needs 1 rows of 512 keys", c.sparse = 4);
    BREAKING(fused, 561002, "needs 1 rows of 512 keys", c.mask = blank(ACL_INT8, INTS(1, 1, 511)));
    good.mask = NULL;
    run_fused(good);
    EXPECT(good.out, 0, 13);
    good.mask = tensor(ACL_INT8, INTS(1, 1, 4 * BLOCK), VALUES(1, 0, 0, 0));
    run_fused(good);
    EXPECT(good.out, 0, 14);
    good.out = halves(INTS(1, 1, D));
    OK(decode(good));
    OK(LAUNCH(aclnnIncreFlashAttentionV4));
    EXPECT(good.out, 0, 14);
}

static Call wide_call(int64_t heads) {
    Call c = small_call();
    c.query = c.out = halves(INTS(2, heads, 256)), c.key = c.value = halves(INTS(2, BLOCK, 256));
    c.heads = heads, c.kv_heads = 1;
    return c;
}

TEST(layout_tnd_takes_grouped_heads_of_256_from_release_9_1) {
    REFUSED(561002, "head size is 256", fused(wide_call(2)));
    restart_with("BELAY_SIM_VERSION", "9.1.0");
    REFUSED(561002, "head size is 256", fused(wide_call(1)));
    OK(fused(wide_call(2)));
    OK(aclDestroyAclOpExecutor(executor));
}
