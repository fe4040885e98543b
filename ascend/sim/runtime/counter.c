// Call counters, the faults that they trigger, and the leak report.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "runtime.h"

uint64_t totals[TOTALS];

static const char *const total_names[TOTALS] = {
    [TOTAL_SYNCS] = "syncs",     [TOTAL_MALLOCS] = "mallocs",     [TOTAL_LAUNCHES] = "launches",
    [TOTAL_REPLAYS] = "replays", [TOTAL_H2D_BYTES] = "h2d_bytes", [TOTAL_D2H_BYTES] = "d2h_bytes",
    [TOTAL_LEAKS] = "leaks",     [TOTAL_COLD_CAPTURES] = "cold_captures",
};

static SimCounter *calls;

// One entry for each kind of handle and of memory.
static struct {
    const char *what;
    uint64_t count;
} leaks[SIM_KINDS + 2];

void counter_bump(SimCounter *counter) {
    if (!counter->listed) {
        counter->listed = true;
        counter->next = calls;
        calls = counter;
    }
    counter->value++;
}

void counters_reset(void) {
    memset(totals, 0, sizeof totals);
    memset(leaks, 0, sizeof leaks);
    for (SimCounter *c = calls; c; c = c->next)
        c->value = 0;
}

uint64_t belaySimCounter(const char *name) {
    SIM_ENTER();
    if (!name)
        return 0;
    for (int i = 0; i < TOTALS; i++)
        if (strcmp(name, total_names[i]) == 0)
            return totals[i];
    unsigned device;
    if (sscanf(name, "memory:%2u", &device) == 1 && device < MAX_DEVICES)
        return devices[device].memory;
    for (const SimCounter *c = calls; c; c = c->next)
        if (strcmp(name, c->name) == 0)
            return c->value;
    return 0;
}

aclError count_or_inject(FaultSite site) {
    Total total = site == FAULT_SYNC ? TOTAL_SYNCS : site == FAULT_MALLOC ? TOTAL_MALLOCS : TOTAL_LAUNCHES;
    if (++totals[total] != settings.fault_at || site != settings.fault_site)
        return ACL_OK;
    if (settings.fault_marker[0]) {
        int marker = open(settings.fault_marker, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
        if (marker < 0 && errno == EEXIST)
            return ACL_OK;
        SIM_REQUIRE(marker >= 0, ERR_FILE, "BELAY_SIM_FAULT_ONCE: %s", strerror(errno));
        close(marker);
    }
    return sim_fail(settings.fault_code, "fault injected by BELAY_SIM_FAULT after %" PRIu64 " %s",
                    settings.fault_at - 1, total_names[total]);
}

void leak_note(const char *what) {
    size_t i = 0;
    while (leaks[i].what && strcmp(leaks[i].what, what) != 0)
        i++;
    leaks[i].what = what;
    leaks[i].count++;
    totals[TOTAL_LEAKS]++;
}

void leaks_report(void) {
    for (size_t i = 0; i < SIM_COUNT(leaks) && leaks[i].what; i++)
        fprintf(stderr, "cann-sim: leak: %s: %" PRIu64 "\n", leaks[i].what, leaks[i].count);
}
