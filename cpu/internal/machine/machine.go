// Package machine reports the processor and the memory that this process may use.
package machine

import (
	"io/fs"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Machine is what the operating system offers this process.
type Machine struct {
	// Model is the processor's name, if known.
	Model string
	// Cores counts the cores that the process may run on.
	Cores int
	// Quota is how many cores' worth of time its cgroup allows, or +Inf.
	Quota float64
	// Memory is the bytes that it could have if it ran alone, and Available the
	// bytes that it can take now. Both are 0 if unknown.
	Memory, Available int64
	// Nodes is empty if the system reports no NUMA nodes.
	Nodes []Node
}

// Threads returns how many threads can run all the time without being throttled.
func (m Machine) Threads() int { return max(1, int(min(float64(m.Cores), m.Quota))) }

// Linux reads a machine with that many usable cores from the proc and sys
// folders of root. A file that is missing sets no limit.
func Linux(root fs.FS, cores int) Machine {
	meminfo := read(root, "proc/meminfo")
	m := Machine{
		Model:     strings.TrimLeft(field(read(root, "proc/cpuinfo"), "model name"), ": \t"),
		Cores:     cores,
		Quota:     math.Inf(1),
		Memory:    number(field(meminfo, "MemTotal:")) << 10,
		Available: number(field(meminfo, "MemAvailable:")) << 10,
		Nodes:     nodes(root),
	}
	for _, dir := range cgroups(root, "cpu") {
		quota, period, v2 := strings.Cut(read(root, dir, "cpu.max"), " ")
		if !v2 {
			quota, period = read(root, dir, "cpu.cfs_quota_us"), read(root, dir, "cpu.cfs_period_us")
		}
		if number(quota) > 0 && number(period) > 0 {
			m.Quota = min(m.Quota, float64(number(quota))/float64(number(period)))
		}
	}
	for _, dir := range cgroups(root, "memory") {
		m.limitMemory(root, dir, "memory.max", "memory.current", "")
		m.limitMemory(root, dir, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
	}
	return m
}

// limitMemory applies one cgroup's limit. Its usage includes the page cache,
// which gives way when memory is needed.
func (m *Machine) limitMemory(root fs.FS, dir, limitFile, usageFile, statPrefix string) {
	limit := number(read(root, dir, limitFile))
	if limit <= 0 {
		return
	}
	stat := read(root, dir, "memory.stat")
	cache := number(field(stat, statPrefix+"active_file ")) + number(field(stat, statPrefix+"inactive_file "))
	held := max(0, number(read(root, dir, usageFile))-cache)
	m.Memory, m.Available = min(m.Memory, limit), min(m.Available, max(1, limit-held))
}

// cgroups lists the folders whose limits on a controller bind this process: its
// own cgroup's and those above it, in either version. A container often has its
// own cgroup mounted at the top, where the walk ends.
func cgroups(root fs.FS, controller string) []string {
	const mount = "sys/fs/cgroup"
	dirs := []string{mount}
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		top := mount
		if slices.Contains(strings.Split(fields[1], ","), controller) {
			top = path.Join(mount, controller)
		} else if fields[1] != "" {
			continue
		}
		for dir := path.Join("/", fields[2]); dir != "/"; dir = path.Dir(dir) {
			dirs = append(dirs, top+dir)
		}
		dirs = append(dirs, top)
	}
	return dirs
}

// read returns a file's text, or nothing if it cannot be read.
func read(root fs.FS, name ...string) string {
	data, _ := fs.ReadFile(root, path.Join(name...))
	return string(data)
}

// field returns the rest of the first line of text that starts with key.
func field(text, key string) string {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

// number returns the integer that text starts with, or 0, as for "max".
func number(text string) int64 {
	word, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	n, _ := strconv.ParseInt(word, 10, 64)
	return n
}
