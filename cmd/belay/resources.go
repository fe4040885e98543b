package main

import (
	"log/slog"
	"os"
	"runtime/debug"
	"syscall"
)

const (
	// otherMemory covers what the host holds outside --max-request-memory: the
	// tokenizer, the cache of grammars, and the work in progress on a large request.
	otherMemory = 512 << 20
	// otherDescriptors covers the files that are not connections within the limit: the
	// spare connections, a download's, and those that start a plugin.
	otherDescriptors = 96
)

// limitHeap has Go collect garbage before the heap passes what the host can need.
// Left alone, Go would let it grow to twice that.
func limitHeap(requestMemory int64) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(requestMemory + otherMemory)
	}
}

// connectionLimit returns wanted, or as many connections as leave the process the
// descriptors to restart its plugin.
func connectionLimit(wanted int, log *slog.Logger) int {
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) != nil || files.Cur >= uint64(wanted)+otherDescriptors {
		return wanted
	}
	limit := max(1, int(files.Cur)-otherDescriptors)
	log.Info("lowered --max-connections to fit the limit on open files (ulimit -n)", "connections", limit, "files", files.Cur)
	return limit
}
