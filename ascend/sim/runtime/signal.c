// The signal handlers that CANN installs as it is loaded, to write a stack trace.
#include <signal.h>

#include "runtime.h"

static struct sigaction displaced[NSIG];

// Like CANN's handler up to 9.1, this one runs on whatever stack the thread is using, and passes the signal on by
// raising it again. The displaced handler then sees a signal that was sent, not the fault.
static void pass_on(int number) {
    volatile char frame[8192];
    for (size_t i = 0; i < sizeof frame; i++)
        frame[i] = 0;
    sigaction(number, &displaced[number], NULL);
    raise(number);
}

__attribute__((constructor)) static void take_signals(void) {
    static const int taken[] = {SIGINT, SIGQUIT, SIGILL,  SIGTRAP, SIGABRT, SIGBUS,
                                SIGFPE, SIGSEGV, SIGTERM, SIGXCPU, SIGXFSZ, SIGSYS};
    const char *setting = getenv("ASCEND_COREDUMP_SIGNAL");
    if (setting && strcmp(setting, "none") == 0)
        return;
    for (size_t i = 0; i < SIM_COUNT(taken); i++)
        sigaction(taken[i], &(struct sigaction){.sa_handler = pass_on}, &displaced[taken[i]]);
}
