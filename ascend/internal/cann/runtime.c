//go:build linux && cgo

#include <dlfcn.h>

#include "binding.h"

const char *cann_load(cann_api *api, const char *path, bool global, bool *simulated) {
  // Never closed: CANN starts threads and registers exit handlers.
  void *library = dlopen(path, RTLD_LAZY | (global ? RTLD_GLOBAL : RTLD_LOCAL));
  if (!library) return dlerror();
  CANN_FUNCTIONS(CANN_RESOLVE)
  CANN_OPTIONAL_FUNCTIONS(CANN_RESOLVE)
  if (dlsym(library, "belaySimMarker")) *simulated = true;
  return NULL;
}

const char *cann_missing(const cann_api *api) {
  CANN_FUNCTIONS(CANN_REQUIRE)
  return NULL;
}

aclError cann_version(const cann_api *api, char *package, char *version) {
  return api->aclsysGetVersionStr(package, version);
}

aclError cann_init(const cann_api *api) { return api->aclInit(NULL); }

aclError cann_finalize(const cann_api *api) { return api->aclFinalize(); }

const char *cann_error_text(const cann_api *api) { return api->aclGetRecentErrMsg(); }

const char *cann_soc_name(const cann_api *api) { return api->aclrtGetSocName(); }

aclError cann_device_count(const cann_api *api, uint32_t *count) {
  return api->aclrtGetDeviceCount(count);
}

aclError cann_set_device(const cann_api *api, int32_t device) {
  return api->aclrtSetDevice(device);
}

aclError cann_reset_device(const cann_api *api, int32_t device) {
  return api->aclrtResetDevice(device);
}

aclError cann_mem_info(const cann_api *api, size_t *free, size_t *total) {
  return api->aclrtGetMemInfo(ACL_HBM_MEM, free, total);
}

aclError cann_malloc(const cann_api *api, cann_addr *addr, size_t size) {
  void *pointer = NULL;
  aclError status = api->aclrtMalloc(&pointer, size, ACL_MEM_MALLOC_HUGE_FIRST);
  *addr = (cann_addr)pointer;
  return status;
}

aclError cann_free(const cann_api *api, cann_addr addr) { return api->aclrtFree((void *)addr); }

aclError cann_malloc_host(const cann_api *api, void **host, size_t size) {
  return api->aclrtMallocHost(host, size);
}

aclError cann_free_host(const cann_api *api, void *host) { return api->aclrtFreeHost(host); }

aclError cann_zero(const cann_api *api, cann_addr dst, size_t size) {
  return api->aclrtMemset((void *)dst, size, 0, size);
}

aclError cann_upload(const cann_api *api, cann_addr dst, const void *src, size_t size) {
  return api->aclrtMemcpy((void *)dst, size, src, size, ACL_MEMCPY_HOST_TO_DEVICE);
}

aclError cann_new_handle(const cann_api *api, aclrtStream *handle) {
  if (api->aclrtCreateStreamWithConfig) {
    uint32_t flags = ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC;
    if (api->aclrtCreateStreamWithConfig(handle, /* priority */ 0, flags) == 0) return 0;
    api->aclGetRecentErrMsg();  // Reading clears the refusal's text.
  }
  return api->aclrtCreateStream(handle);
}

aclError cann_create_stream(cann_stream *s) {
  aclError status = s->api->aclrtGetCurrentContext(&s->context);
  return status ? status : cann_new_handle(s->api, &s->handle);
}

aclError cann_destroy_stream(const cann_stream *s) { return s->api->aclrtDestroyStream(s->handle); }

aclError cann_synchronize(const cann_stream *s) { return s->api->aclrtSynchronizeStream(s->handle); }

aclError cann_abort(const cann_stream *s) {
  aclError status = s->api->aclrtSetCurrentContext(s->context);
  return status ? status : s->api->aclrtStreamAbort(s->handle);
}

aclError cann_upload_async(const cann_stream *s, cann_addr dst, const void *src, size_t size) {
  return s->api->aclrtMemcpyAsync((void *)dst, size, src, size, ACL_MEMCPY_HOST_TO_DEVICE,
                                  s->handle);
}

aclError cann_download_async(const cann_stream *s, void *dst, cann_addr src, size_t size) {
  return s->api->aclrtMemcpyAsync(dst, size, (void *)src, size, ACL_MEMCPY_DEVICE_TO_HOST,
                                  s->handle);
}
