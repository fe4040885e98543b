//go:build linux && cgo

package simtest

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static int64_t read_counter(const char *name) {
  // Both layouts have this library, and it depends on the runtime.
  void *library = dlopen("libnnopbase.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return -1;
  uint64_t (*counter)(const char *) = (uint64_t (*)(const char *))dlsym(library, "belaySimCounter");
  int64_t value = counter ? (int64_t)counter(name) : -1;
  dlclose(library);
  return value;
}
*/
import "C"

import "unsafe"

// Counter returns a counter of the stand-in that the process has loaded, or -1 if
// there is none.
func Counter(name string) int64 {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	return int64(C.read_counter(cName))
}
