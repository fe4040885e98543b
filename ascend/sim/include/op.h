// What libnnopbase offers the operator libraries: tensors, executors and arithmetic.
#ifndef SIM_OP_H
#define SIM_OP_H

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "aclnn.h"
#include "sim.h"

// Compiles a function a second time for an x86-64 extension, and chooses at load time.
#if defined(__x86_64__) && defined(__GLIBC__)
#define SIM_ALSO_FOR(extension) __attribute__((target_clones(extension, "default")))
#else
#define SIM_ALSO_FOR(extension)
#endif

enum { MAX_RANK = 8, MAX_OPERANDS = 12, LANES = 8 };

// Eight floats at any address.
typedef float Lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

// dtype.c

// Sets of dtypes.
#define DTYPE(name) (1u << ACL_##name)
#define HALVES (DTYPE(FLOAT16) | DTYPE(BF16))
#define FLOATS (HALVES | DTYPE(FLOAT))
#define INDICES (DTYPE(INT32) | DTYPE(INT64))
#define PACKED_SCALES (DTYPE(INT64) | DTYPE(UINT64))
#define ANY_DTYPE (~0u)

// Returns 0 for a dtype that is not simulated.
size_t sim_dtype_size(aclDataType dtype);
const char *sim_dtype_name(aclDataType dtype);
// Convert n elements, from element first on, between one of FLOATS and float32. Ties round to even.
void sim_load(float *restrict dst, const void *restrict src, aclDataType dtype, int64_t first, int64_t n);
void sim_store(void *restrict dst, aclDataType dtype, int64_t first, const float *restrict src, int64_t n);
// Rounds values to the precision of one of FLOATS.
void sim_round(float *values, aclDataType dtype, int64_t n);
// Converts n elements between any two dtypes.
void sim_convert(void *dst, aclDataType to, const void *src, aclDataType from, int64_t n);

// tensor.c

typedef struct {
    aclDataType dtype;
    int rank;
    int64_t dims[MAX_RANK], strides[MAX_RANK];
    uintptr_t base; // the device address of the storage
    int64_t offset;
    int64_t tiled; // the elements of the storage if its format is NZ, or else 0
    char *data; // the first element's bytes; set only while a kernel runs
} Tensor;

typedef struct {
    char text[MAX_RANK * 21 + 3];
} Shape;

// A tensor with only dims, to compare others with.
#define DIMS(...) (&(Tensor){.rank = SIM_COUNT(((int64_t[]){__VA_ARGS__})), .dims = {__VA_ARGS__}})

// The product of dims from..to-1.
int64_t sim_product(const Tensor *t, int from, int to);
// The elements from the first to the last, with the gaps between them.
int64_t sim_span(const Tensor *t);
// Whether the dims from this one on are laid out in row-major order without gaps.
bool sim_dense_from(const Tensor *t, int from);
void sim_make_dense(Tensor *t);
bool sim_same_dims(const Tensor *a, const Tensor *b);
Shape sim_shape(const Tensor *t);
// Checks a dim that may count from the end, and makes it count from the start.
aclnnStatus sim_axis(const Tensor *t, int64_t *dim);
void sim_move_last(Tensor *t, int64_t dim);
// Gives t the dims of like, by repeating elements.
aclnnStatus sim_broadcast(Tensor *t, const Tensor *like);
// Copies between views of equal dims, converting the dtype.
void sim_copy(const Tensor *dst, const Tensor *src);

static inline int64_t sim_elements(const Tensor *t) { return sim_product(t, 0, t->rank); }
static inline int64_t sim_last_dim(const Tensor *t) { return t->rank ? t->dims[t->rank - 1] : 1; }
static inline int64_t sim_rows(const Tensor *t) { return sim_product(t, 0, t->rank - 1); }
static inline size_t sim_bytes(const Tensor *t) { return (size_t)sim_elements(t) * sim_dtype_size(t->dtype); }
static inline float *sim_floats(int64_t n) { return sim_alloc((size_t)n * sizeof(float)); }

// Reads element i of a dense tensor of INDICES.
static inline int64_t sim_index(const Tensor *t, int64_t i) {
    return t->dtype == ACL_INT32 ? ((const int32_t *)t->data)[i] : ((const int64_t *)t->data)[i];
}

// descriptor.c

typedef struct {
    uint64_t count;
    const aclTensor *items[];
} TensorList;

typedef struct {
    int64_t count;
    int64_t values[];
} IntArray;

typedef struct {
    aclDataType dtype;
    double value;
} Scalar;

// vector.c

// Replaces each x by exp(x - the largest), and returns their sum.
float sim_exp_shifted(float *x, int64_t n, float *largest);
// Sets chosen to the indices of the k largest or smallest of n values, best first.
// Equal values come in the order of their indices, and NaN counts as the largest.
void sim_top_k(int64_t *chosen, int64_t k, const float *row, int64_t n, bool largest);
// Quantizes a row so that its largest magnitude becomes 127, and returns the scale, which is NaN if any value is.
float sim_quantize_row(int8_t *dst, const float *row, int64_t n);
// Under BELAY_SIM_BATCH_ROUNDING, moves values by up to an eighth of dtype's last place, as the seed decides.
void sim_jitter(float *values, int64_t n, aclDataType dtype, uint64_t seed);

// Ties round to even, and the ends saturate. NaN has no documented result; it gets the worst.
static inline int8_t sim_to_int8(float value) { return (int8_t)fminf(fmaxf(rintf(value), INT8_MIN), INT8_MAX); }
static inline float sim_sigmoid(float x) { return 1 / (1 + expf(-x)); }

// product.c. A weight w is a view [n,k] of memory that is dense as [n,k] or as [k,n].

// The most rows that should share one pass over a weight.
enum { BAND = 48 };

// Sets out, which is [rows,n], to the products of w with rows first..first+rows-1 of x, which is dense.
void sim_multiply(float *out, const Tensor *x, int64_t first, int64_t rows, const Tensor *w);
// Sets n sums to the products of an int8 w with one row.
void sim_multiply_int8(int32_t *sums, const int8_t *x, const Tensor *w);
// Returns (weight + offset) * scale for one of the dense [k,n] matrices in weight, as a view for sim_multiply whose
// data the caller frees. The results have the precision of scale, which has a row for each group of inputs.
Tensor sim_antiquantize(const Tensor *weight, const Tensor *scale, const Tensor *offset, int64_t matrix, int64_t group);
// The n of a weight [..,k,n]. An int32 holds eight int4 outputs, the first in its lowest bits.
static inline int64_t sim_outputs(const Tensor *w) { return sim_last_dim(w) * (w->dtype == ACL_INT32 ? 8 : 1); }
// Like sim_load, but also for PACKED_SCALES.
void sim_load_scales(float *dst, const Tensor *t, int64_t first, int64_t n);

// op.c and executor.c

// How an operator uses a tensor. Without DENSE or STRIDED, a strided one goes through the workspace.
enum {
    IN = 1,
    OUT = 2,
    DENSE = 4,    // a strided one is refused
    STRIDED = 8,  // the kernel follows the strides itself
    OPTIONAL = 16, // may be NULL
    TILED = 32,    // must be in format NZ, which no other may be
};

typedef struct {
    const char *name;
    const aclTensor *handle;
    unsigned use, dtypes;
} Operand;

typedef struct Op Op;

// Computes on t, which is op's tensors with their data. A failure is a fault on the device.
typedef aclError Kernel(const Op *op, const Tensor *t);

// An operator with its arguments: an executor, and as a copy a launch.
struct Op {
    SimKernel head;
    float (*map)(const Op *op, float x); // for sim_op_map
    Kernel *compute;
    Kernel *placeholder; // under BELAY_SIM_NO_MATH, fills small outputs that the host acts on
    bool cube;           // faults as the AI Core, not the vector core
    int count;
    Operand operands[MAX_OPERANDS];
    Tensor tensors[MAX_OPERANDS];
    const void *others[MAX_OPERANDS]; // the other descriptors, which must also live until phase 2
    int64_t ints[6];
    double reals[2];
    uint64_t scratch; // workspace bytes beyond those that every operator takes
    uint64_t workspace_size;
    uintptr_t workspace;
    bool repeatable;
    int64_t length_count;
    int64_t lengths[]; // appended by sim_op_finish_with
};

// Starts phase 1: checks each operand's handle, dtype and layout, and copies it to op->tensors.
aclnnStatus sim_op_begin(Op *op, const char *name, const Operand *operands, size_t count);
// Looks up a descriptor other than a tensor. On failure it returns NULL, with the text set for ERR_NULL.
const void *sim_op_use(Op *op, SimKind kind, const char *name, const void *handle);
// Reads a scalar that must have one of these dtypes.
aclnnStatus sim_op_scalar(Op *op, const char *name, const aclScalar *handle, unsigned dtypes, double *value);
// Finds the tensor of a list that must hold exactly one. Any other length fails with code.
aclnnStatus sim_op_only_tensor(Op *op, const char *name, const aclTensorList *handle, aclnnStatus code,
                               const aclTensor **tensor);
// Checks that operand i has these dims, or the dtype of operand j.
aclnnStatus sim_op_dims(const Op *op, int i, const Tensor *want, aclnnStatus code);
aclnnStatus sim_op_dtype(const Op *op, int i, int j);
// Ends phase 1 with an executor of this kind, which keeps the values of up to two arrays in lengths.
aclnnStatus sim_op_finish_with(const Op *op, SimKind kind, const IntArray *first, const IntArray *second,
                               uint64_t *workspaceSize, aclOpExecutor **executor);
aclnnStatus sim_op_launch(const char *name, void *workspace, uint64_t workspaceSize, aclOpExecutor *executor,
                          aclrtStream stream);
// The bytes of workspace that hold a dense copy of operand i, or 0 if it needs none.
uint64_t sim_op_staging(const Op *op, int i);

static inline aclnnStatus sim_op_finish(const Op *op, uint64_t *workspaceSize, aclOpExecutor **executor) {
    return sim_op_finish_with(op, SIM_EXECUTOR, NULL, NULL, workspaceSize, executor);
}

// map.c

// Is phase 1 of an operator that applies op->map to each element. The result has the precision of self.
aclnnStatus sim_op_map(Op *op, const char *name, const aclTensor *self, const aclTensor *out);

// math/copy.c

// Has an operand that was declared STRIDED reach the kernel as a dense copy.
void sim_op_contiguous(Op *op, int i);

// Defines an operator's phase 2.
#define SIM_PHASE_2(name)                                                                                    \
    aclnnStatus name(void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream) { \
        SIM_ENTER();                                                                                         \
        return sim_op_launch(#name, workspace, workspaceSize, executor, stream);                             \
    }

#endif
