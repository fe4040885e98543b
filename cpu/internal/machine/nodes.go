package machine

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

// Node is a NUMA node on which the process may run.
type Node struct {
	ID int
	// CPUs lists those in the process's affinity mask.
	CPUs []int
	// HasMemory says that the node has memory, and that the process's cpuset allows it.
	HasMemory bool
}

// nodes returns the nodes that have a usable CPU, in order.
func nodes(root fs.FS) (usable []Node) {
	const dir = "sys/devices/system/node"
	status := read(root, "proc/self/status")
	allowed := func(ids []int, key string) []int {
		mask := list(field(status, key))
		return slices.DeleteFunc(ids, func(id int) bool { return mask != nil && !slices.Contains(mask, id) })
	}
	memories := allowed(list(read(root, dir, "has_memory")), "Mems_allowed_list:")
	for _, id := range list(read(root, dir, "online")) {
		if cpus := allowed(list(read(root, dir, "node"+strconv.Itoa(id), "cpulist")), "Cpus_allowed_list:"); len(cpus) > 0 {
			usable = append(usable, Node{ID: id, CPUs: cpus, HasMemory: slices.Contains(memories, id)})
		}
	}
	return usable
}

// list returns the numbers in a text such as "0-3,8".
func list(text string) (ids []int) {
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		first, last, _ := strings.Cut(item, "-")
		for id := number(first); id <= max(number(first), number(last)); id++ {
			ids = append(ids, int(id))
		}
	}
	return ids
}
