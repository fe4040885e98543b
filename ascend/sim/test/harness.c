// Runs the tests, or those whose names contain the argument, and stops at the first failure.
#include "harness.h"

#include <pthread.h>
#include <stdio.h>

enum { MAX_TESTS = 256, MAX_OWNED = 512 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];

static struct {
    aclError (*release)(void *);
    void *what;
} owned[MAX_OWNED];

static size_t test_count, owned_count;
static const char *current;

aclrtStream stream;

void add_test(const char *name, void (*run)(void)) {
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void check(bool holds, const char *what, const char *file, int line) {
    if (holds)
        return;
    fprintf(stderr, "%s:%d: %s: %s\n", file, line, current, what);
    _Exit(1);
}

void check_status(aclError got, aclError want, const char *text, const char *file, int line) {
    const char *message = aclGetRecentErrMsg();
    char what[2048];
    snprintf(what, sizeof what, "got %d (%s), want %d (%s)", got, message ? message : "", want, text ? text : "");
    check(got == want && (!text || (message && strstr(message, text))), what, file, line);
}

static void *own(aclError (*release)(void *), void *what) {
    owned[owned_count].release = release;
    return owned[owned_count++].what = what;
}

char *device_bytes(size_t size) {
    void *pointer;
    OK(aclrtMalloc(&pointer, size, ACL_MEM_MALLOC_HUGE_FIRST));
    return own(aclrtFree, pointer);
}

char *pinned_bytes(size_t size) {
    void *pointer;
    OK(aclrtMallocHost(&pointer, size));
    return own(aclrtFreeHost, pointer);
}

aclrtStream new_stream(void) {
    aclrtStream made;
    OK(aclrtCreateStream(&made));
    return own(aclrtDestroyStream, made);
}

aclrtEvent new_event(uint32_t flags) {
    aclrtEvent made;
    OK(aclrtCreateEventWithFlag(&made, flags));
    return own(aclrtDestroyEvent, made);
}

char first_byte(const void *device) {
    char byte;
    OK(aclrtMemcpy(&byte, 1, device, 1, ACL_MEMCPY_DEVICE_TO_HOST));
    return byte;
}

aclError sync_stream(void) { return aclrtSynchronizeStream(stream); }

static void *call(void *run) {
    (*(void (**)(void))run)();
    return NULL;
}

void on_another_thread(void (*run)(void)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, call, &run) == 0 && pthread_join(thread, NULL) == 0);
}

void start(void) {
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    stream = new_stream();
}

void stop(void) {
    release_descriptors();
    for (; owned_count > 0; owned_count--)
        OK(owned[owned_count - 1].release(owned[owned_count - 1].what));
    OK(aclrtResetDevice(0));
    OK(aclFinalize());
    CHECK(belaySimCounter("leaks") == 0);
    stream = NULL;
}

void restart_with(const char *name, const char *value) {
    stop();
    setenv(name, value, 1);
    start();
}

int main(int argc, char **argv) {
    size_t passed = 0;
    for (size_t i = 0; i < test_count; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1]))
            continue;
        current = tests[i].name;
        clearenv();
        start();
        tests[i].run();
        if (stream)
            stop();
        passed++;
    }
    printf("%zu tests passed\n", passed);
    return passed == 0;
}
