// Start and end, settings, contexts, counters and injected faults.
#include <stdio.h>
#include <unistd.h>

#include "hccl.h"

#include "harness.h"

TEST(init_and_finalize_come_in_pairs) {
    CHECK(belaySimMarker() == 1);
    REFUSED(100002, "already", aclInit(NULL));
    stop();
    REFUSED(100037, "already", aclFinalize());
    REFUSED(100001, "aclInit", aclrtSetDevice(0));
}

TEST(a_bad_setting_is_named) {
    static const char *const cases[][2] = {
        {"BELAY_SIM_MEMORY", "4G"},    {"BELAY_SIM_DEVICES", "65"},     {"BELAY_SIM_OCCUPIED", "99999999999"},
        {"BELAY_SIM_STREAMS", "-1"},   {"BELAY_SIM_NO_MATH", "yes"},    {"BELAY_SIM_NO_CAPTURE", "old"},
        {"BELAY_SIM_FAULT", "sync:0"}, {"BELAY_SIM_FAULT", "sync:1:x"}, {"BELAY_SIM_FAULT", "copy:1"},
    };
    stop();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        clearenv();
        setenv(cases[i][0], cases[i][1], 1);
        REFUSED(100000, cases[i][0], aclInit(NULL));
    }
}

TEST(chip_and_version_follow_the_settings_even_before_init) {
    char version[128];
    CHECK(strcmp(aclrtGetSocName(), "Ascend910B4") == 0);
    OK(aclsysGetVersionStr("runtime", version));
    CHECK(strcmp(version, "8.5.0") == 0);
    REFUSED(100003, "no package", aclsysGetVersionStr("toolkit", version));
    stop();
    setenv("BELAY_SIM_SOC", "Ascend310P3", 1);
    setenv("BELAY_SIM_VERSION", "8.1.RC1", 1);
    CHECK(strcmp(aclrtGetSocName(), "Ascend310P3") == 0);
    OK(aclsysGetVersionStr("runtime", version));
    CHECK(strcmp(version, "8.1.RC1") == 0);
}

TEST(visible_devices_are_parsed_as_cann_does) {
    static const struct {
        const char *list;
        uint32_t count;
    } cases[] = {{"1", 1}, {"1,2,3", 3}, {"1, 2,3", 1}, {"1,3,8", 2}, {"0,1x", 1},
                 {"", 0},  {"8", 0},     {"2,1", 0},    {"1,1", 0}};
    uint32_t count;
    OK(aclrtGetDeviceCount(&count));
    CHECK(count == 8);
    stop();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv("ASCEND_RT_VISIBLE_DEVICES", cases[i].list, 1);
        OK(aclInit(NULL));
        count = 0;
        CHECK(aclrtGetDeviceCount(&count) == (cases[i].count ? 0 : 207004) && count == cases[i].count);
        REFUSED(107001, "no device", aclrtSetDevice((int32_t)count));
        OK(aclFinalize());
    }
}

static void use_without_and_with_a_context(void) {
    void *pointer;
    CHECK(aclGetRecentErrMsg() == NULL);
    REFUSED(107002, "no context", aclrtMalloc(&pointer, 1, ACL_MEM_MALLOC_HUGE_FIRST));
    REFUSED(107002, "no context", sync_stream());
    REFUSED(361001, "no context", PLAN(aclnnSoftmax, NULL, 0, NULL));
    OK(aclrtSetDevice(0));
    OK(sync_stream());
    OK(aclrtResetDevice(0));
}

TEST(contexts_and_error_text_belong_to_a_thread) {
    CHECK(aclrtSetDevice(-1) == 107001);
    on_another_thread(use_without_and_with_a_context);
    CHECK(strstr(aclGetRecentErrMsg(), "aclrtSetDevice: there is no device -1"));
    CHECK(aclGetRecentErrMsg() == NULL);
    OK(sync_stream()); // the other thread's reset took only its own reference
}

TEST(a_stream_belongs_to_its_context) {
    aclrtContext first, second;
    OK(aclrtGetCurrentContext(&first));
    REFUSED(107000, "default context", aclrtDestroyContext(first));
    OK(aclrtCreateContext(&second, 0));
    REFUSED(107003, "another context", sync_stream());
    REFUSED(107003, "another context", aclrtDestroyStream(stream));
    OK(aclrtDestroyContext(second));
    REFUSED(107002, "no context", sync_stream());
    REFUSED(107002, "no live context", aclrtSetCurrentContext(second));
    REFUSED(107002, "not set", aclrtResetDevice(1));
    OK(aclrtSetCurrentContext(first));
}

TEST(calls_and_bytes_are_counted) {
    char *device = device_bytes(64), *host = pinned_bytes(64);
    OK(aclrtMemcpyAsync(device, 64, host, 40, ACL_MEMCPY_HOST_TO_DEVICE, stream));
    OK(aclrtMemcpyAsync(host, 64, device, 24, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    RUN(aclnnSoftmax, blank(ACL_FLOAT, INTS(2)), 0, blank(ACL_FLOAT, INTS(2)));
    OK(sync_stream());
    CHECK(belaySimCounter("syncs") == 1 && belaySimCounter("mallocs") == 5 && belaySimCounter("launches") == 1);
    CHECK(belaySimCounter("h2d_bytes") == 40 && belaySimCounter("d2h_bytes") == 24);
    CHECK(belaySimCounter("aclrtMemcpyAsync") == 2 && belaySimCounter("aclnnSoftmaxGetWorkspaceSize") == 1);
    CHECK(belaySimCounter("aclInit") == 1 && belaySimCounter("aclnnMatmul") == 0);
}

TEST(leaks_are_reported_at_finalize) {
    void *pointer;
    aclrtStream leaked;
    aclrtEvent event;
    aclmdlRI graph;
    stop();
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    OK(aclrtMallocHost(&pointer, 8));
    OK(aclrtMalloc(&pointer, 8, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtCreateStream(&leaked));
    OK(aclrtCreateEvent(&event));
    OK(aclrtRecordEvent(event, leaked));
    OK(aclmdlRICaptureBegin(leaked, CAPTURE_GLOBAL));
    OK(aclmdlRICaptureEnd(leaked, &graph));
    aclTensor *t = aclCreateTensor((int64_t[]){2}, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, (int64_t[]){2}, 1, pointer);
    OK(PLAN(aclnnSoftmax, t, 0, t));
    HcclRootInfo root;
    OK(HcclGetRootInfo(&root));
    OK(HcclCommInitRootInfo(1, &root, 0, &pointer));
    CHECK(belaySimCounter("memory:0") == 64 && belaySimCounter("memory:1") == 0);

    char report[1024] = "";
    int ends[2], saved = dup(STDERR_FILENO);
    CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    aclError code = aclFinalize();
    CHECK(dup2(saved, STDERR_FILENO) >= 0 && close(saved) == 0 && close(ends[1]) == 0);
    CHECK(code == 0 && read(ends[0], report, sizeof report - 1) > 0 && close(ends[0]) == 0);
    CHECK(belaySimCounter("leaks") == 9); // the eight above, and the device
    CHECK(strstr(report, "cann-sim: leak: device allocations: 1\n") && strstr(report, "executors: 1\n"));
}

TEST(an_injected_device_fault_lasts_until_the_device_is_reset) {
    restart_with("BELAY_SIM_FAULT", "sync:2");
    char *device = device_bytes(1);
    OK(sync_stream());
    OK(aclrtMemsetAsync(device, 1, 7, 1, stream));
    REFUSED(507015, "injected", sync_stream());
    REFUSED(507015, "injected", aclrtSynchronizeDevice());
    CHECK(first_byte(device) == (char)0xff);
    restart_with("BELAY_SIM_FAULT", "sync:2:507046");
    OK(sync_stream());
    REFUSED(507046, "injected", sync_stream());
}

TEST(a_marker_file_makes_a_fault_happen_once) {
    char folder[] = "/tmp/cann-sim-XXXXXX", marker[64];
    CHECK(mkdtemp(folder));
    snprintf(marker, sizeof marker, "%s/fired", folder);
    setenv("BELAY_SIM_FAULT_ONCE", marker, 1);
    restart_with("BELAY_SIM_FAULT", "sync:1");
    REFUSED(507015, "injected", sync_stream());
    restart_with("BELAY_SIM_FAULT", "sync:1");
    OK(sync_stream());
    CHECK(unlink(marker) == 0 && rmdir(folder) == 0);
}

TEST(an_injected_malloc_or_launch_failure_passes) {
    void *pointer;
    restart_with("BELAY_SIM_FAULT", "malloc:1");
    REFUSED(207001, "injected", aclrtMalloc(&pointer, 1, ACL_MEM_MALLOC_HUGE_FIRST));
    device_bytes(1);
    restart_with("BELAY_SIM_FAULT", "launch:1");
    aclTensor *x = tensor(ACL_FLOAT, INTS(2), VALUES(3)), *y = blank(ACL_FLOAT, INTS(2));
    OK(PLAN(aclnnSoftmax, x, 0, y));
    REFUSED(361001, "injected", LAUNCH(aclnnSoftmax));
    RUN(aclnnSoftmax, x, 0, y);
    EXPECT(y, 0, 0.5);
}
