// The arithmetic of latent attention, in float32. All heads read the same keys, so each is one more row of a matmul.
#include "latent.h"

Tensor latent_gather(const Tensor *cache, const Span *s) {
    Tensor rows = {.dtype = cache->dtype, .rank = 2, .dims = {s->keys, sim_last_dim(cache)}};
    int64_t block = cache->dims[1], row_bytes = rows.dims[1] * (int64_t)sim_dtype_size(rows.dtype);
    sim_make_dense(&rows);
    rows.data = sim_alloc(sim_bytes(&rows));
    for (int64_t at = 0; at < s->keys; at += block)
        memcpy(rows.data + at * row_bytes, cache->data + s->blocks[at / block] * block * row_bytes,
               (size_t)(sim_min(block, s->keys - at) * row_bytes));
    return rows;
}

aclError latent_check_blocks(const Tensor *cache, const Span *s) {
    for (int64_t b = 0; b * cache->dims[1] < s->keys; b++)
        SIM_REQUIRE(s->blocks[b] >= 0 && s->blocks[b] < cache->dims[0], ERR_INVALID,
                    "a sequence names block %d of a cache of %" PRId64, s->blocks[b], cache->dims[0]);
    return ACL_OK;
}

// Sets each of n scores to that of terms, or hides it if it is not among a token's positions.
static void keep_chosen(float *scores, const float *terms, int64_t n, const Tensor *chosen, int64_t token) {
    int64_t count = sim_last_dim(chosen);
    const int32_t *positions = (const int32_t *)chosen->data + token * count;
    for (int64_t j = 0; j < n; j++)
        scores[j] = -INFINITY;
    for (int64_t i = 0; i < count && positions[i] >= 0; i++)
        scores[positions[i]] = terms[positions[i]];
}

aclError latent_attend(const Op *op, const Tensor *t, const Span *s, const Tensor *chosen) {
    SIM_TRY(latent_check_blocks(&t[KEY], s));
    Tensor keys = latent_gather(&t[KEY], s), ropes = latent_gather(&t[KEY_ROPE], s);
    Tensor values = latent_gather(&t[VALUE], s);
    int64_t heads = t[QUERY].dims[1], total = s->tokens * heads, band = sim_min(total, BAND);
    float *scores = sim_floats(band * (2 * s->keys + LATENT_SIZE)), *terms = scores + band * s->keys;
    float *out = terms + band * s->keys, scale = (float)op->reals[SCALE];
    for (int64_t done = 0; done < total; done += BAND) {
        int64_t rows = sim_min(BAND, total - done), first = s->first_token * heads + done;
        int64_t n = keys.dims[0] = ropes.dims[0] = span_visible(s, (done + rows - 1) / heads);
        float sums[BAND], largest;
        sim_multiply(scores, &t[QUERY], first, rows, &keys);
        sim_multiply(terms, &t[QUERY_ROPE], first, rows, &ropes);
        for (int64_t r = 0; r < rows; r++) {
            int64_t token = (done + r) / heads, visible = span_visible(s, token);
            float *row = scores + r * n, *term = terms + r * n;
            for (int64_t j = 0; j < visible; j++)
                row[j] = term[j] = (row[j] + term[j]) * scale;
            if (chosen)
                keep_chosen(row, term, visible, chosen, s->first_token + token);
            sums[r] = sim_exp_shifted(row, visible, &largest);
            memset(row + visible, 0, (size_t)(n - visible) * sizeof *row);
        }
        Tensor weights = {.dtype = ACL_FLOAT, .rank = 2, .dims = {rows, n}, .data = (char *)scores}, columns = values;
        columns.dims[0] = n;
        sim_move_last(&columns, 0);
        sim_multiply(out, &weights, 0, rows, &columns);
        for (int64_t i = 0; i < rows * LATENT_SIZE; i++)
            out[i] /= sums[i / LATENT_SIZE];
        sim_jitter(out, rows * LATENT_SIZE, t[RESULT].dtype, (uint64_t)(t[QUERY].dims[0] << 32 | first));
        sim_store(t[RESULT].data, t[RESULT].dtype, first * LATENT_SIZE, out, rows * LATENT_SIZE);
    }
    free(scores);
    free(keys.data);
    free(ropes.data);
    free(values.data);
    return ACL_OK;
}
