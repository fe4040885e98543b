// Streams and events.
#include <pthread.h>

#include "harness.h"

TEST(a_sync_runs_only_its_own_stream) {
    aclrtStream other = new_stream();
    char *a = device_bytes(1), *b = device_bytes(1), *c = device_bytes(1);
    OK(aclrtMemsetAsync(a, 1, 1, 1, stream));
    OK(aclrtMemsetAsync(b, 1, 2, 1, other));
    OK(aclrtMemsetAsync(c, 1, 3, 1, NULL));
    OK(sync_stream());
    CHECK(first_byte(a) == 1 && first_byte(b) != 2 && first_byte(c) != 3);
    REFUSED(107000, "synchronise it first", aclrtDestroyStream(other));
    OK(aclrtSynchronizeDevice());
    CHECK(first_byte(b) == 2 && first_byte(c) == 3);
}

TEST(streams_are_limited_and_graphs_take_one) {
    restart_with("BELAY_SIM_STREAMS", "2");
    aclrtStream second, third;
    aclmdlRI graph;
    OK(aclrtCreateStream(&second));
    REFUSED(207008, "all 2 streams", aclrtCreateStream(&third));
    REFUSED(207008, "all 2 streams", aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    OK(aclrtDestroyStream(second));
    REFUSED(107003, "no live stream", aclrtSynchronizeStream(second));
    OK(aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    OK(aclmdlRICaptureEnd(stream, &graph));
    REFUSED(207008, "all 2 streams", aclrtCreateStream(&third));
    OK(aclmdlRIDestroy(graph));
    new_stream();
}

TEST(the_failure_mode_decides_whether_later_tasks_run) {
    for (uint64_t stops = 0; stops <= 1; stops++) {
        aclrtStream s = new_stream();
        char *later = device_bytes(1);
        void *freed;
        REFUSED(107000, "no failure mode", aclrtSetStreamFailureMode(s, 2));
        OK(aclrtSetStreamFailureMode(s, stops));
        REFUSED(107000, "only once", aclrtSetStreamFailureMode(s, stops));
        OK(aclrtMalloc(&freed, 1, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtMemsetAsync(freed, 1, 0, 1, s));
        OK(aclrtMemsetAsync(later, 1, 4, 1, s));
        OK(aclrtFree(freed));
        REFUSED(507013, "freed", aclrtSynchronizeStream(s));
        CHECK((first_byte(later) == 4) == !stops);
        CHECK(aclrtSynchronizeStream(s) == (stops ? 507013 : 0));
    }
}

TEST(a_wait_runs_the_other_stream_up_to_the_record) {
    aclrtStream other = new_stream();
    aclrtEvent event = new_event(EVENT_SYNC);
    char *a = device_bytes(1), *b = device_bytes(1);
    OK(aclrtMemsetAsync(a, 1, 1, 1, other));
    OK(aclrtRecordEvent(event, other));
    OK(aclrtStreamWaitEvent(stream, event));
    OK(aclrtMemsetAsync(a, 1, 2, 1, other));
    OK(aclrtRecordEvent(event, other));
    OK(aclrtMemcpyAsync(b, 1, a, 1, ACL_MEMCPY_DEVICE_TO_DEVICE, stream));
    OK(sync_stream());
    CHECK(first_byte(b) == 1);
    OK(aclrtSynchronizeEvent(event));
    CHECK(first_byte(a) == 2);
}

TEST(events_can_be_polled_and_timed) {
    aclrtEvent first = new_event(EVENT_TIME_LINE), last = new_event(EVENT_TIME_LINE), plain = new_event(EVENT_SYNC);
    aclrtEventRecordedStatus status;
    float ms = -1;
    OK(aclrtRecordEvent(first, stream));
    OK(aclrtRecordEvent(plain, stream));
    OK(aclrtRecordEvent(last, stream));
    REFUSED(107006, "complete", aclrtEventElapsedTime(&ms, first, last));
    OK(aclrtQueryEventStatus(last, &status));
    CHECK(status == 0);
    OK(aclrtQueryEventStatus(last, &status));
    CHECK(status == 1);
    OK(aclrtEventElapsedTime(&ms, first, last));
    CHECK(ms >= 0);
    REFUSED(107006, "TIME_LINE", aclrtEventElapsedTime(&ms, first, plain));
}

TEST(an_events_flags_limit_its_use) {
    aclrtEvent plain, ex;
    REFUSED(107000, "flags", aclrtCreateEventWithFlag(&plain, EVENT_EXTERNAL | EVENT_SYNC));
    REFUSED(107000, "flags", aclrtCreateEventExWithFlag(&ex, EVENT_EXTERNAL));
    OK(aclrtCreateEvent(&plain));
    OK(aclrtCreateEventExWithFlag(&ex, EVENT_TIME_LINE));
    REFUSED(207000, "can be reset", aclrtResetEvent(plain, stream));
    REFUSED(207000, "can be reset", aclrtResetEvent(ex, stream));
    REFUSED(207000, "can be reset", aclrtResetEvent(new_event(EVENT_TIME_LINE), stream));
    REFUSED(207000, "can wait only", aclrtStreamWaitEvent(stream, ex));
    REFUSED(107000, "no live event", aclrtStreamWaitEvent(plain, stream)); // the arguments are swapped
    OK(aclrtRecordEvent(plain, stream));
    OK(aclrtDestroyEvent(plain));
    OK(aclrtDestroyEvent(ex));
    REFUSED(107000, "no live event", aclrtDestroyEvent(ex));
    OK(sync_stream());
}

static void *record_later(void *event) {
    while (belaySimCounter("syncs") < 2)
        continue;
    OK(aclrtSetDevice(0));
    OK(aclrtRecordEvent(event, NULL));
    OK(aclrtResetDevice(0));
    return NULL;
}

TEST(a_blocked_sync_times_out_or_is_freed_by_another_thread) {
    aclrtEvent event = new_event(EVENT_EXTERNAL);
    pthread_t thread;
    OK(aclrtStreamWaitEvent(stream, event));
    REFUSED(507046, "nothing records", aclrtSynchronizeStreamWithTimeout(stream, 1));
    CHECK(pthread_create(&thread, NULL, record_later, event) == 0);
    OK(aclrtSynchronizeStreamWithTimeout(stream, 600000));
    CHECK(pthread_join(thread, NULL) == 0);
}
