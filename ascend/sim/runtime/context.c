// Devices, and the context that each thread is bound to.
#include "runtime.h"

Device devices[MAX_DEVICES];

static _Thread_local void *bound;

aclError context_current(Context **context) {
    SIM_TRY(require_init());
    *context = sim_handle_get(SIM_CONTEXT, bound);
    SIM_REQUIRE(*context, ERR_NO_CONTEXT, "this thread has no context; call aclrtSetDevice on it");
    return ACL_OK;
}

aclError sim_require_context(void) {
    Context *context;
    return context_current(&context);
}

aclError sim_current_device(int *device) {
    Context *context;
    SIM_TRY(context_current(&context));
    *device = context->device;
    return ACL_OK;
}

static aclError check_device(int32_t device) {
    SIM_TRY(require_init());
    SIM_REQUIRE(device >= 0 && (uint32_t)device < settings.devices, ERR_DEVICE_ID,
                "there is no device %d; %u are visible", device, settings.devices);
    return ACL_OK;
}

static Context *context_new(int device) {
    Context *context = sim_alloc(sizeof *context);
    context->handle = sim_handle_new(SIM_CONTEXT, context);
    context->device = device;
    context->default_stream = stream_new(context);
    devices[device].contexts++;
    return context;
}

// What a context still owns has leaked, and so has a device's memory once its last context goes.
static void context_free(Context *context) {
    Device *device = &devices[context->device];
    streams_reclaim(context);
    graphs_reclaim(context);
    events_reclaim(context);
    if (device->default_context == context)
        device->default_context = NULL;
    if (--device->contexts == 0) {
        memory_reclaim(context->device);
        *device = (Device){0};
    }
    free(sim_handle_take(context->handle));
}

void contexts_reclaim(void) {
    size_t cursor = 0;
    for (Context *context; (context = object_next(SIM_CONTEXT, &cursor));) {
        leak_note("contexts and devices not reset");
        context_free(context);
    }
}

aclError aclrtGetDeviceCount(uint32_t *count) {
    SIM_ENTER();
    SIM_TRY(require_init());
    SIM_REQUIRE(count, ERR_PARAM, "count is NULL");
    SIM_REQUIRE(settings.devices > 0, ERR_NO_DEVICE, "%s", settings.no_device);
    *count = settings.devices;
    return ACL_OK;
}

aclError aclrtSetDevice(int32_t device) {
    SIM_ENTER();
    SIM_TRY(check_device(device));
    if (devices[device].references++ == 0)
        devices[device].default_context = context_new(device);
    bound = devices[device].default_context->handle;
    return ACL_OK;
}

aclError aclrtResetDevice(int32_t device) {
    SIM_ENTER();
    SIM_TRY(check_device(device));
    SIM_REQUIRE(devices[device].references > 0, ERR_NO_CONTEXT, "device %d is not set", device);
    if (--devices[device].references == 0)
        context_free(devices[device].default_context);
    return ACL_OK;
}

aclError aclrtCreateContext(aclrtContext *context, int32_t device) {
    SIM_ENTER();
    SIM_TRY(check_device(device));
    SIM_REQUIRE(context, ERR_PARAM, "context is NULL");
    *context = bound = context_new(device)->handle;
    return ACL_OK;
}

aclError aclrtDestroyContext(aclrtContext handle) {
    SIM_ENTER();
    Context *context = sim_handle_get(SIM_CONTEXT, handle);
    SIM_REQUIRE(context, ERR_NO_CONTEXT, "%p is no live context", handle);
    SIM_REQUIRE(context != devices[context->device].default_context, ERR_RT_PARAM,
                "the default context cannot be destroyed; call aclrtResetDevice");
    context_free(context);
    return ACL_OK;
}

aclError aclrtSetCurrentContext(aclrtContext handle) {
    SIM_ENTER();
    SIM_REQUIRE(sim_handle_get(SIM_CONTEXT, handle), ERR_NO_CONTEXT, "%p is no live context", handle);
    bound = handle;
    return ACL_OK;
}

aclError aclrtGetCurrentContext(aclrtContext *context) {
    SIM_ENTER();
    SIM_TRY(sim_require_context());
    SIM_REQUIRE(context, ERR_PARAM, "context is NULL");
    *context = bound;
    return ACL_OK;
}
