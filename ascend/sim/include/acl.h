// The part of CANN's runtime interface that the stand-in provides, and its own two additions.
#ifndef SIM_ACL_H
#define SIM_ACL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef int aclError;
typedef void *aclrtContext, *aclrtStream, *aclrtEvent, *aclrtTaskGrp, *aclmdlRI;

enum {
    ACL_OK = 0,
    ERR_PARAM = 100000,
    ERR_UNINITIALIZED = 100001,
    ERR_REPEAT_INIT = 100002,
    ERR_FILE = 100003,
    ERR_REPEAT_FINALIZE = 100037,
    ERR_RT_PARAM = 107000,
    ERR_DEVICE_ID = 107001,
    ERR_NO_CONTEXT = 107002,
    ERR_STREAM_CONTEXT = 107003,
    ERR_GRAPH_CONTEXT = 107004,
    ERR_NO_TIMESTAMP = 107006,
    ERR_UNALIGNED = 107008,
    ERR_ABORTED = 107023,
    ERR_CAPTURE_DEPENDENCY = 107024,
    ERR_UNJOINED = 107025,
    ERR_GRAPH_CAPTURING = 107026,
    ERR_CAPTURING = 107027,
    ERR_EVENT_CAPTURED = 107028,
    ERR_NOT_CAPTURING = 107029,
    ERR_CAPTURE_MODE = 107030,
    ERR_DEFAULT_STREAM = 107031,
    ERR_CAPTURE_CONFLICT = 107032,
    ERR_TASK_GROUP = 107033,
    ERR_CAPTURE_UNMATCHED = 107036,
    ERR_GRAPH_RUNNING = 107037,
    ERR_WRONG_THREAD = 107038,
    ERR_NULL = 161001,
    ERR_INVALID = 161002,
    ERR_UNSUPPORTED = 207000,
    ERR_OUT_OF_MEMORY = 207001,
    ERR_NO_DEVICE = 207004,
    ERR_OUT_OF_STREAMS = 207008,
    ERR_RUNTIME = 361001,
    ERR_GRAPH_FAULT = 507011,
    ERR_DMA_FAULT = 507013,
    ERR_CUBE_FAULT = 507015,
    ERR_VECTOR_FAULT = 507035,
    ERR_SYNC_TIMEOUT = 507046,
    ERR_COLLECTIVE = 507048,
    ERR_INVALIDATED = 507903,
    ERR_INNER = 561000,
    ERR_TILING = 561002,
    ERR_NO_KERNEL = 561003,
};

typedef enum {
    ACL_MEMCPY_HOST_TO_HOST,
    ACL_MEMCPY_HOST_TO_DEVICE,
    ACL_MEMCPY_DEVICE_TO_HOST,
    ACL_MEMCPY_DEVICE_TO_DEVICE,
    ACL_MEMCPY_DEFAULT,
} aclrtMemcpyKind;

typedef enum {
    ACL_MEM_MALLOC_HUGE_FIRST,
    ACL_MEM_MALLOC_HUGE_ONLY,
    ACL_MEM_MALLOC_NORMAL_ONLY,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P,
    ACL_MEM_MALLOC_HUGE_ONLY_P2P,
    ACL_MEM_MALLOC_NORMAL_ONLY_P2P,
} aclrtMemMallocPolicy;

typedef enum { ACL_DDR_MEM, ACL_HBM_MEM } aclrtMemAttr;
typedef enum { EVENT_NOT_READY, EVENT_COMPLETE } aclrtEventRecordedStatus;
typedef enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED } aclmdlRICaptureMode;
typedef enum { CAPTURE_NONE, CAPTURE_ACTIVE, CAPTURE_INVALIDATED } aclmdlRICaptureStatus;
enum { STREAM_FAST_LAUNCH = 0x1, STREAM_FAST_SYNC = 0x2 };
enum { EVENT_SYNC = 0x1, EVENT_PROGRESS = 0x2, EVENT_TIME_LINE = 0x8, EVENT_EXTERNAL = 0x20 };

// Returns 1. Its presence tells a caller that the device is simulated.
int belaySimMarker(void);
// Returns a symbol's calls, or one of the documented figures, since aclInit; 0 for any other name.
uint64_t belaySimCounter(const char *name);

aclError aclInit(const char *configPath);
aclError aclFinalize(void);
const char *aclGetRecentErrMsg(void);
const char *aclrtGetSocName(void);
aclError aclsysGetVersionStr(char *package, char *version);

aclError aclrtGetDeviceCount(uint32_t *count);
aclError aclrtSetDevice(int32_t device);
aclError aclrtResetDevice(int32_t device);
aclError aclrtCreateContext(aclrtContext *context, int32_t device);
aclError aclrtDestroyContext(aclrtContext context);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtGetCurrentContext(aclrtContext *context);

aclError aclrtCreateStream(aclrtStream *stream);
aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t priority, uint32_t flags);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t ms);
aclError aclrtStreamAbort(aclrtStream stream);
aclError aclrtSynchronizeDevice(void);

aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t *available, size_t *total);
aclError aclrtMalloc(void **pointer, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void *pointer);
aclError aclrtMallocHost(void **pointer, size_t size);
aclError aclrtFreeHost(void *pointer);
aclError aclrtMemcpy(void *dst, size_t dstMax, const void *src, size_t n, aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void *dst, size_t dstMax, const void *src, size_t n, aclrtMemcpyKind kind,
                          aclrtStream stream);
aclError aclrtMemset(void *dst, size_t dstMax, int32_t value, size_t n);
aclError aclrtMemsetAsync(void *dst, size_t dstMax, int32_t value, size_t n, aclrtStream stream);

aclError aclrtCreateEvent(aclrtEvent *event);
aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t flags);
aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flags);
aclError aclrtDestroyEvent(aclrtEvent event);
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream);
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
aclError aclrtSynchronizeEvent(aclrtEvent event);
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus *status);
aclError aclrtEventElapsedTime(float *ms, aclrtEvent start, aclrtEvent end);

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *graph);
aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus *status, aclmdlRI *graph);
aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode);
aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream);
aclError aclmdlRIDestroy(aclmdlRI graph);
aclError aclmdlRICaptureTaskGrpBegin(aclrtStream stream);
aclError aclmdlRICaptureTaskGrpEnd(aclrtStream stream, aclrtTaskGrp *group);
aclError aclmdlRICaptureTaskUpdateBegin(aclrtStream stream, aclrtTaskGrp group);
aclError aclmdlRICaptureTaskUpdateEnd(aclrtStream stream);

#endif
