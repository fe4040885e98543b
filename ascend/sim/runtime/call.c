// The frame of every call: the lock, and each thread's error text.
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t left = PTHREAD_COND_INITIALIZER;

static _Thread_local const char *current_call, *failed_call;
static _Thread_local char error_text[TEXT_SIZE];

int sim_enter(SimCounter *call) {
    pthread_mutex_lock(&lock);
    current_call = call->name;
    counter_bump(call);
    return 0;
}

void sim_leave(int *unused) {
    (void)unused;
    sim_wake();
    pthread_mutex_unlock(&lock);
}

bool sim_yield(const struct timespec *deadline) {
    return pthread_cond_clockwait(&left, &lock, CLOCK_MONOTONIC, deadline) == 0;
}

void sim_wake(void) { pthread_cond_broadcast(&left); }

int64_t clock_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

void wait_until(int64_t ns, bool poll) {
    pthread_mutex_unlock(&lock);
    while (clock_ns() < ns)
        if (!poll)
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
    pthread_mutex_lock(&lock);
}

struct timespec sim_deadline(int64_t ms) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    int64_t ns = t.tv_nsec + ms * 1000000;
    return (struct timespec){t.tv_sec + ns / 1000000000, ns % 1000000000};
}

aclError sim_fail(aclError code, const char *format, ...) {
    char text[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    strcpy(error_text, text);
    failed_call = current_call;
    return code;
}

const char *sim_error_text(void) { return error_text; }

void error_clear(void) { failed_call = NULL; }

const char *aclGetRecentErrMsg(void) {
    SIM_ENTER();
    static _Thread_local char message[2 * TEXT_SIZE];
    if (!failed_call)
        return NULL;
    snprintf(message, sizeof message, "[simulated] %s: %s", failed_call, error_text);
    error_clear();
    return message;
}

static void *or_abort(void *memory) {
    if (!memory) {
        fputs("cann-sim: the host is out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *sim_alloc(size_t size) { return or_abort(calloc(1, size ? size : 1)); }

// Makes room for one more item.
void *grow(void *array, size_t count, size_t *capacity, size_t item_size) {
    if (count < *capacity)
        return array;
    *capacity = *capacity ? 2 * *capacity : 64;
    return or_abort(realloc(array, *capacity * item_size));
}
