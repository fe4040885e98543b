// Descriptors, executors and the checks that all operators share. Softmax stands for them all.
#include "harness.h"

static aclTensor *floats(int64_t n) { return tensor(ACL_FLOAT, INTS(n), VALUES(0)); }

static aclTensor *create(int64_t dim, int64_t stride, int64_t offset, int64_t storage, void *data) {
    return aclCreateTensor(&dim, 1, ACL_FLOAT, &stride, offset, ACL_FORMAT_ND, &storage, 1, data);
}

#define NOT_MADE(text, call) REFUSED(1, text, (call) == NULL)

TEST(constructors_return_null_for_bad_arguments) {
    int64_t ones[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1};
    NOT_MADE("negative", create(2, -1, 1, 2, NULL));
    NOT_MADE("negative", create(2, 1, -1, 2, NULL));
    NOT_MADE("reaches element 4 of a storage of 4", create(2, 3, 1, 4, NULL));
    NOT_MADE("too large", create(INT64_MAX, INT64_MAX, 0, INT64_MAX, NULL));
    NOT_MADE("at most 8 dims", aclCreateTensor(ones, 9, ACL_FLOAT, ones, 0, ACL_FORMAT_ND, ones, 9, NULL));
    NOT_MADE("dtype 29", aclCreateTensor(ones, 1, 29, ones, 0, ACL_FORMAT_ND, ones, 1, NULL));
    NOT_MADE("format 30", aclCreateTensor(ones, 1, ACL_FLOAT, ones, 0, 30, ones, 1, NULL));
    NOT_MADE("no live tensor", aclCreateTensorList((const aclTensor *[]){NULL}, 1));
    NOT_MADE("NULL", aclCreateIntArray(NULL, 1));
    NOT_MADE("NULL", aclCreateScalar(NULL, ACL_FLOAT));
}

TEST(a_list_owns_its_tensors) {
    const aclTensor *t = create(1, 1, 0, 1, NULL);
    OK(aclDestroyTensorList(aclCreateTensorList(&t, 1)));
    floats(1); // takes the freed slot
    REFUSED(161002, "already destroyed", aclDestroyTensor(t));
    t = create(1, 1, 0, 1, NULL);
    aclTensorList *list = aclCreateTensorList(&t, 1);
    REFUSED(161002, "another kind", aclDestroyTensor((aclTensor *)list));
    OK(aclDestroyTensor(t));
    REFUSED(161002, "already destroyed", aclDestroyTensorList(list));
}

TEST(phase_2_only_queues_and_uses_up_the_executor) {
    aclTensor *out = floats(2);
    RUN(aclnnSoftmax, floats(2), 0, out);
    CHECK(element(out, 0) == 0);
    REFUSED(161002, "used up", LAUNCH(aclnnSoftmax));
    REFUSED(161002, "used up", aclDestroyAclOpExecutor(executor));
    REFUSED(161001, "NULL", aclnnSoftmax(NULL, 0, NULL, stream));
    EXPECT(out, 0, 0.5);
    OK(PLAN(aclnnSoftmax, floats(2), 0, out));
    REFUSED(161002, "is for aclnnSoftmax", LAUNCH(aclnnLogSoftmax));
    REFUSED(161001, "self is NULL", PLAN(aclnnSoftmax, NULL, 0, out));
    REFUSED(161001, "executor is NULL", aclnnSoftmaxGetWorkspaceSize(out, 0, out, &workspace_size, NULL));
}

TEST(descriptors_must_live_until_phase_2_and_no_longer) {
    aclTensor *out = floats(2), *in = create(2, 1, 0, 2, address_of(floats(2)));
    RUN(aclnnSoftmax, in, 0, out);
    OK(PLAN(aclnnSoftmax, in, 0, out));
    OK(aclDestroyTensor(in));
    REFUSED(161002, "self was destroyed", LAUNCH(aclnnSoftmax));
    REFUSED(161001, "self is no live tensor", PLAN(aclnnSoftmax, in, 0, out));
    EXPECT(out, 0, 0.5);
    aclIntArray *dims = aclCreateIntArray((int64_t[]){0}, 1);
    OK(PLAN(aclnnLogSumExp, out, dims, true, floats(1)));
    OK(aclDestroyIntArray(dims));
    REFUSED(161002, "array or scalar was destroyed", LAUNCH(aclnnLogSumExp));
}

TEST(every_operator_needs_a_workspace_and_overwrites_it) {
    aclTensor *in = floats(2), *out = floats(2), *bystander = floats(4096);
    OK(PLAN(aclnnSoftmax, in, 0, out));
    REFUSED(161002, "but needs", aclnnSoftmax(NULL, 0, executor, stream));
    OK(PLAN(aclnnSoftmax, in, 0, out));
    REFUSED(161001, "the workspace is NULL", aclnnSoftmax(NULL, workspace_size, executor, stream));
    OK(PLAN(aclnnSoftmax, in, 0, out));
    OK(aclnnSoftmax(device_bytes(workspace_size - 1), workspace_size, executor, stream));
    REFUSED(507035, "the workspace", sync_stream());
    OK(PLAN(aclnnSoftmax, in, 0, out));
    OK(aclnnSoftmax(address_of(bystander), workspace_size, executor, stream));
    OK(sync_stream());
    CHECK(isnan(element(bystander, 0)));
}

static aclError softmax_at(char *in, char *out) {
    OK(PLAN(aclnnSoftmax, tensor_at(ACL_FLOAT, INTS(10), in), 0, tensor_at(ACL_FLOAT, INTS(10), out)));
    return LAUNCH(aclnnSoftmax);
}

TEST(tensors_are_aligned_padded_and_apart) {
    char *arena = device_bytes(256);
    REFUSED(161002, "not 32-byte aligned", softmax_at(arena + 16, arena + 128));
    REFUSED(161002, "out overlaps self", softmax_at(arena, arena));
    REFUSED(161002, "out overlaps self", softmax_at(arena, arena + 32));
    REFUSED(161002, "self starts in the padding of out", softmax_at(arena + 64, arena));
    OK(softmax_at(arena + 96, arena));
    OK(sync_stream());
}

TEST(a_bad_address_faults_at_the_sync) {
    char *good = device_bytes(40);
    void *gone;
    OK(softmax_at(device_bytes(39), good));
    REFUSED(507035, "aclnnSoftmax failed: self: 40 bytes at offset 0 are outside", sync_stream());
    OK(softmax_at(pinned_bytes(40), good));
    REFUSED(507035, "not memory of device 0", sync_stream());

    OK(aclrtMalloc(&gone, 40, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(softmax_at(good, gone));
    OK(aclrtFree(gone));
    REFUSED(507035, "has been freed", sync_stream());

    aclrtContext mine, other;
    OK(aclrtGetCurrentContext(&mine));
    OK(aclrtCreateContext(&other, 1));
    OK(aclrtMalloc(&gone, 40, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtSetCurrentContext(mine));
    OK(softmax_at(good, gone));
    REFUSED(507035, "not memory of device 0", sync_stream());
    OK(aclrtFree(gone));
    OK(aclrtDestroyContext(other));
}

TEST(a_repeatable_executor_takes_new_addresses) {
    aclTensor *first = floats(2), *second = floats(2), *in = floats(2);
    aclTensor *out = tensor_at(ACL_FLOAT, INTS(2), address_of(first));
    char *peaked = address_of(tensor(ACL_FLOAT, INTS(2), VALUES(0, 200)));
    OK(PLAN(aclnnSoftmax, in, 0, out));
    REFUSED(161002, "not repeatable", aclSetInputTensorAddr(executor, 0, in, peaked));
    OK(aclSetAclOpExecutorRepeatable(executor));
    OK(LAUNCH(aclnnSoftmax));
    REFUSED(161002, "beyond", aclSetInputTensorAddr(executor, 1, in, peaked));
    REFUSED(161002, "another tensor", aclSetInputTensorAddr(executor, 0, out, peaked));
    OK(aclSetInputTensorAddr(executor, 0, in, peaked));
    OK(aclSetOutputTensorAddr(executor, 0, out, address_of(second)));
    OK(LAUNCH(aclnnSoftmax));
    OK(aclDestroyAclOpExecutor(executor));
    EXPECT(first, 0, 0.5, 0.5);
    EXPECT(second, 0, 0, 1);
}

TEST(strided_tensors_go_through_a_larger_workspace_and_cannot_repeat) {
    aclTensor *both = tensor(ACL_FLOAT, INTS(4), VALUES(7, 9, 7, 9));
    RUN(aclnnSoftmax, floats(2), 0, floats(2));
    uint64_t dense_size = workspace_size;
    OK(PLAN(aclnnSoftmax, view(both, INTS(2), INTS(2), 0), 0, view(both, INTS(2), INTS(2), 1)));
    CHECK(workspace_size > dense_size);
    REFUSED(561000, "copies self internally", aclSetAclOpExecutorRepeatable(executor));
    OK(LAUNCH(aclnnSoftmax));
    EXPECT(both, 0, 7, 0.5, 7, 0.5);
}

TEST(without_arithmetic_checks_remain_and_picks_are_valid) {
    restart_with("BELAY_SIM_NO_MATH", "1");
    aclTensor *logits = tensor(ACL_FLOAT, INTS(3), VALUES(1, 2, 3)), *out = blank(ACL_FLOAT, INTS(3));
    aclTensor *best = tensor(ACL_INT32, INTS(1), VALUES(9)), *values = floats(2), *ids = blank(ACL_INT64, INTS(2));
    RUN(aclnnSoftmax, logits, 0, out);
    RUN(aclnnArgMax, logits, 0, true, best);
    RUN(aclnnTopk, logits, 2, 0, true, true, values, ids);
    EXPECT(out, 0, 0);
    EXPECT(best, 0, 0);
    EXPECT(values, 0, 0, -100);
    EXPECT(ids, 0, 0, 1);
    OK(softmax_at(device_bytes(39), device_bytes(40)));
    REFUSED(507035, "outside", sync_stream());
}
