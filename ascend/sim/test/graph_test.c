// Capture, replay and task-group updates.
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

static aclmdlRI graph;

static void begin(void) { OK(aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL)); }
static aclError end(void) { return aclmdlRICaptureEnd(stream, &graph); }
static void replay(void) { OK(aclmdlRIExecuteAsync(graph, stream)); }

static void expect_invalidated(void) {
    aclmdlRICaptureStatus status;
    OK(aclmdlRICaptureGetInfo(stream, &status, NULL));
    CHECK(status == 2);
    REFUSED(507903, "invalidated", aclrtMemsetAsync(device_bytes(1), 1, 0, 1, stream));
    REFUSED(507903, "invalidated", end());
    OK(aclmdlRICaptureGetInfo(stream, &status, NULL));
    CHECK(status == 0 && graph == NULL);
}

// Queues out = factor * x, for [1,1] tensors. The scalars do not outlive the call.
static void scale(aclTensor *out, aclTensor *x, aclTensor *one, float factor) {
    aclScalar *beta = aclCreateScalar(&(float){0}, ACL_FLOAT), *alpha = aclCreateScalar(&factor, ACL_FLOAT);
    RUN(aclnnAddmm, one, x, one, beta, alpha, out, 0);
    OK(aclDestroyScalar(beta));
    OK(aclDestroyScalar(alpha));
}

static aclTensor *number(double value) { return tensor(ACL_FLOAT, INTS(1, 1), VALUES(value)); }

TEST(a_replay_has_frozen_arguments_and_fresh_memory_contents) {
    aclTensor *x = number(2), *one = number(1), *out = number(0);
    begin();
    scale(out, x, one, 10);
    OK(end());
    EXPECT(out, 0, 0);
    replay();
    REFUSED(107037, "not done", aclmdlRIDestroy(graph));
    EXPECT(out, 0, 20);
    put(x, 0, VALUES(3));
    replay();
    EXPECT(out, 0, 30);
    CHECK(belaySimCounter("launches") == 1 && belaySimCounter("replays") == 2);
    OK(aclmdlRIDestroy(graph));
    REFUSED(107000, "no live graph", aclmdlRIExecuteAsync(graph, stream));
}

TEST(a_graphs_workspace_and_events_must_outlive_it) {
    void *workspace;
    aclrtEvent event;
    OK(aclrtCreateEventWithFlag(&event, EVENT_EXTERNAL));
    OK(PLAN(aclnnSoftmax, number(1), 0, number(0)));
    OK(aclrtMalloc(&workspace, workspace_size, ACL_MEM_MALLOC_HUGE_FIRST));
    begin();
    OK(aclrtResetEvent(event, stream));
    OK(aclnnSoftmax(workspace, workspace_size, executor, stream));
    OK(end());
    OK(aclrtFree(workspace));
    replay();
    REFUSED(507011, "aclnnSoftmax failed: the workspace", sync_stream());
    OK(aclrtDestroyEvent(event));
    replay();
    REFUSED(507011, "event was destroyed", sync_stream());
    OK(aclmdlRIDestroy(graph));
}

TEST(illegal_calls_invalidate_a_capture) {
    _Alignas(64) char pageable[1] = "";
    char *device = device_bytes(1);
    aclrtStream other = new_stream();
    aclrtEvent event = new_event(EVENT_SYNC);
    aclrtEventRecordedStatus status;
#define ILLEGAL(code, text, call) (begin(), REFUSED(code, text, call), expect_invalidated())
    ILLEGAL(107027, "synchronisation", sync_stream());
    ILLEGAL(107027, "synchronisation", aclrtSynchronizeStream(other));
    ILLEGAL(107027, "synchronisation", aclrtSynchronizeDevice());
    ILLEGAL(107028, "event", aclrtSynchronizeEvent(event));
    ILLEGAL(107028, "event", aclrtQueryEventStatus(event, &status));
    ILLEGAL(107024, "recorded outside", aclrtStreamWaitEvent(stream, event));
    ILLEGAL(107031, "default stream", aclrtMemsetAsync(device, 1, 0, 1, NULL));
    ILLEGAL(107000, "pageable", aclrtMemcpyAsync(device, 1, pageable, 1, ACL_MEMCPY_HOST_TO_DEVICE, stream));
    ILLEGAL(107030, "RELAXED", aclrtMemcpy(device, 1, pageable, 1, ACL_MEMCPY_HOST_TO_DEVICE));
    ILLEGAL(107030, "RELAXED", aclrtMemset(device, 1, 0, 1));
}

static aclError result;

static void fill_now(void) {
    OK(aclrtSetDevice(0));
    result = aclrtMemset(device_bytes(1), 1, 0, 1);
    OK(aclrtResetDevice(0));
}

static void end_now(void) {
    OK(aclrtSetDevice(0));
    result = end();
    OK(aclrtResetDevice(0));
}

TEST(the_capture_mode_decides_what_threads_may_do) {
    begin();
    aclmdlRICaptureMode mode = CAPTURE_RELAXED;
    OK(aclmdlRICaptureThreadExchangeMode(&mode));
    fill_now();
    CHECK(result == 0 && mode == CAPTURE_GLOBAL);
    OK(aclmdlRICaptureThreadExchangeMode(&mode));
    on_another_thread(end_now);
    CHECK(result == 107038);
    on_another_thread(fill_now);
    CHECK(result == 107030);
    expect_invalidated();

    OK(aclmdlRICaptureBegin(stream, CAPTURE_THREAD_LOCAL));
    on_another_thread(fill_now);
    CHECK(result == 0);
    fill_now();
    CHECK(result == 107030);
    expect_invalidated();

    OK(aclmdlRICaptureBegin(stream, CAPTURE_RELAXED));
    fill_now();
    CHECK(result == 0);
    on_another_thread(end_now);
    CHECK(result == 0);
    OK(aclmdlRIDestroy(graph));
}

TEST(begin_and_end_must_match) {
    aclmdlRICaptureStatus status;
    REFUSED(107029, "not capturing", end());
    REFUSED(107031, "default stream", aclmdlRICaptureBegin(NULL, CAPTURE_GLOBAL));
    begin();
    REFUSED(107027, "already", aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    REFUSED(107027, "capturing", aclrtDestroyStream(stream));
    OK(aclmdlRICaptureGetInfo(stream, &status, &graph));
    CHECK(status == 1);
    REFUSED(107026, "still being captured", aclmdlRIDestroy(graph));
    OK(end());
    OK(aclmdlRIDestroy(graph));
}

TEST(a_side_stream_must_rejoin_the_capture) {
    enum { NEVER, EARLY, LAST };
    aclrtStream side = new_stream();
    aclrtEvent fork = new_event(EVENT_SYNC), join = new_event(EVENT_SYNC);
    char *device = device_bytes(1);
    for (int when = NEVER; when <= LAST; when++) {
        begin();
        OK(aclrtRecordEvent(fork, stream));
        OK(aclrtStreamWaitEvent(side, fork));
        OK(aclrtRecordEvent(join, side));
        OK(aclrtMemsetAsync(device, 1, 6, 1, side));
        if (when == LAST)
            OK(aclrtRecordEvent(join, side));
        if (when != NEVER)
            OK(aclrtStreamWaitEvent(stream, join));
        REFUSED(107036, "another stream", aclmdlRICaptureEnd(side, &graph));
        CHECK(end() == (when == LAST ? 0 : 107025));
    }
    replay();
    OK(sync_stream());
    CHECK(first_byte(device) == 6);
    OK(aclmdlRIDestroy(graph));
}

static aclrtTaskGrp capture_group(aclTensor *out, aclTensor *one, aclrtEvent gate) {
    aclrtTaskGrp group;
    begin();
    if (gate) {
        OK(aclrtStreamWaitEvent(stream, gate));
        OK(aclrtResetEvent(gate, stream));
    }
    OK(aclmdlRICaptureTaskGrpBegin(stream));
    scale(out, one, one, 1);
    OK(aclmdlRICaptureTaskGrpEnd(stream, &group));
    OK(end());
    return group;
}

static void update(aclrtStream on, aclrtTaskGrp group, aclTensor *out, aclTensor *one, float factor) {
    aclrtStream usual = stream;
    stream = on;
    OK(aclmdlRICaptureTaskUpdateBegin(on, group));
    scale(out, one, one, factor);
    OK(aclmdlRICaptureTaskUpdateEnd(on));
    stream = usual;
}

TEST(an_update_takes_effect_when_its_stream_reaches_it) {
    aclTensor *one = number(1), *out = number(0);
    aclrtStream side = new_stream();
    aclrtTaskGrp group = capture_group(out, one, NULL);
    update(stream, group, out, one, 2);
    EXPECT(out, 0, 0);
    update(side, group, out, one, 3);
    replay();
    EXPECT(out, 0, 2);
    OK(aclrtSynchronizeStream(side));
    replay();
    EXPECT(out, 0, 3);
    OK(aclmdlRIDestroy(graph));
    REFUSED(107000, "no live task group", aclmdlRICaptureTaskUpdateBegin(stream, group));
}

TEST(an_external_event_lets_an_update_follow_the_replay) {
    aclTensor *one = number(1), *out = number(0);
    aclrtStream side = new_stream();
    aclrtEvent gate = new_event(EVENT_EXTERNAL);
    aclrtTaskGrp group = capture_group(out, one, gate);
    for (int factor = 2; factor <= 3; factor++) {
        replay();
        REFUSED(507046, "nothing records", aclrtSynchronizeStreamWithTimeout(stream, 0));
        update(side, group, out, one, (float)factor);
        OK(aclrtRecordEvent(gate, side));
        EXPECT(out, 0, factor);
    }
    OK(aclmdlRIDestroy(graph));
}

TEST(a_task_group_holds_only_launches_of_one_capture) {
    aclrtTaskGrp group;
    REFUSED(107029, "not capturing", aclmdlRICaptureTaskGrpBegin(stream));
    begin();
    REFUSED(107033, "no open", aclmdlRICaptureTaskGrpEnd(stream, &group));
    OK(aclmdlRICaptureTaskGrpBegin(stream));
    REFUSED(107033, "already open", aclmdlRICaptureTaskGrpBegin(stream));
    REFUSED(107033, "only operator launches", aclrtMemsetAsync(device_bytes(1), 1, 0, 1, stream));
    OK(aclmdlRICaptureTaskGrpEnd(stream, &group));
    REFUSED(107027, "capturing stream", aclmdlRICaptureTaskUpdateBegin(stream, group));
    OK(aclmdlRICaptureTaskGrpBegin(stream));
    REFUSED(107033, "still open", end());
}

TEST(an_update_must_match_its_group) {
    aclTensor *one = number(1), *out = number(0);
    aclrtTaskGrp group = capture_group(out, one, NULL);
    REFUSED(107033, "not updating", aclmdlRICaptureTaskUpdateEnd(stream));
    OK(aclmdlRICaptureTaskUpdateBegin(stream, group));
    REFUSED(107033, "in an update", aclmdlRICaptureTaskUpdateBegin(new_stream(), group));
    REFUSED(107033, "only operator launches", aclrtMemsetAsync(device_bytes(1), 1, 0, 1, stream));
    OK(PLAN(aclnnSoftmax, one, 0, out));
    REFUSED(361001, "107033: aclnnSoftmax cannot replace aclnnAddmm", LAUNCH(aclnnSoftmax));
    REFUSED(107033, "0 of the group's 1", aclmdlRICaptureTaskUpdateEnd(stream));
    OK(aclmdlRICaptureTaskUpdateBegin(stream, group));
    scale(out, one, one, 2);
    OK(PLAN(aclnnSoftmax, one, 0, out));
    REFUSED(361001, "only 1 tasks", LAUNCH(aclnnSoftmax));
    OK(aclmdlRICaptureTaskUpdateEnd(stream));
    OK(sync_stream());
    OK(aclmdlRIDestroy(graph));
}

TEST(an_old_driver_cannot_capture_or_cannot_update) {
    restart_with("BELAY_SIM_NO_CAPTURE", "1");
    REFUSED(207000, "cannot capture", aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    restart_with("BELAY_SIM_NO_CAPTURE", "update");
    REFUSED(207000, "25.0.RC1", aclmdlRICaptureTaskUpdateBegin(stream, capture_group(number(0), number(1), NULL)));
    OK(aclmdlRIDestroy(graph));
}

TEST(a_capture_is_cold_unless_its_kernels_have_run_in_the_same_shapes) {
    aclTensor *x = number(2), *one = number(1), *out = number(0);
    for (int i = 0; i < 2; i++) {
        begin();
        scale(out, x, one, 10);
        OK(end());
        OK(aclmdlRIDestroy(graph));
        CHECK(belaySimCounter("cold_captures") == 1);
        scale(out, x, one, 10);
        OK(sync_stream());
    }
}

static long now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000 + t.tv_nsec / 1000;
}

// Each bound holds however slow the machine is.
TEST(a_replay_lasts_its_delay_and_a_pause_or_a_late_update_is_idle_time) {
    char path[] = "/tmp/cann-sim-idle-XXXXXX";
    FILE *log = fdopen(mkstemp(path), "r");
    restart_with("BELAY_SIM_REPLAY_US", "2000");
    restart_with("BELAY_SIM_IDLE_LOG", path);
    aclrtStream other = new_stream();
    aclrtEvent updated = new_event(EVENT_EXTERNAL);
    begin();
    OK(aclrtStreamWaitEvent(stream, updated));
    OK(aclrtResetEvent(updated, stream));
    OK(end());
    const long pauses[] = {0, 3000, 0}, lateness[] = {0, 0, 5000}, began = now_us();
    long idle_us = 0;
    for (int i = 0; i < 3; i++) {
        usleep(pauses[i]);
        replay();
        usleep(lateness[i]);
        OK(aclrtRecordEvent(updated, other));
        OK(sync_stream());
        long ns = 0;
        CHECK(i == 0 || (fscanf(log, "0 %ld", &ns) == 1 && fgetc(log) == '\n'));
        CHECK(ns / 1000 >= pauses[i] + lateness[i]);
        idle_us += ns / 1000;
    }
    CHECK(now_us() - began >= 3 * 2000 + idle_us);
    fclose(log);
    unlink(path);
    OK(aclmdlRIDestroy(graph));
}
