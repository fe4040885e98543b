package machine

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestLimitsComeFromTheTightestCgroup(t *testing.T) {
	const total, available = 8000 << 10, 6000 << 10
	for _, c := range []struct {
		name, cgroup      string
		files             map[string]string
		threads           int
		memory, available int64
	}{
		{name: "no cgroup", threads: 16, memory: total, available: available},
		{
			name: "v2 without limits", cgroup: "0::/\n",
			files:   map[string]string{"cpu.max": "max 100000\n", "memory.max": "max\n"},
			threads: 16, memory: total, available: available,
		},
		{
			name: "v2 limited by a parent", cgroup: "0::/pod/app\n",
			files: map[string]string{
				"pod/app/cpu.max": "800000 100000\n", "pod/cpu.max": "399000 100000\n",
				"pod/memory.max": "1000\n", "pod/memory.current": "700\n",
				"pod/memory.stat": "anon 200\ninactive_file 400\nactive_file 100\n",
			},
			threads: 3, memory: 1000, available: 800,
		},
		{
			name: "v1 mounted at the top", cgroup: "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n",
			files: map[string]string{
				"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n",
				"memory/memory.limit_in_bytes": "1000\n", "memory/memory.usage_in_bytes": "700\n",
				"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
			},
			threads: 1, memory: 1000, available: 400,
		},
		{
			name: "v1 without limits", cgroup: "4:memory:/\n2:cpu:/\n",
			files: map[string]string{
				"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n",
				"memory/memory.limit_in_bytes": "9223372036854771712\n",
			},
			threads: 16, memory: total, available: available,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			root := fstest.MapFS{
				"proc/self/cgroup": {Data: []byte(c.cgroup)},
				"proc/cpuinfo":     {Data: []byte("model\t\t: 1\nmodel name\t: Example 9000\n")},
				"proc/meminfo":     {Data: []byte("MemTotal:    8000 kB\nMemFree:  10 kB\nMemAvailable:  6000 kB\n")},
			}
			for name, text := range c.files {
				root["sys/fs/cgroup/"+name] = &fstest.MapFile{Data: []byte(text)}
			}
			m := Linux(root, 16)
			assert.Equal(t, "Example 9000", m.Model)
			assert.Equal(t, c.threads, m.Threads())
			assert.Equal(t, c.memory, m.Memory)
			assert.Equal(t, c.available, m.Available)
		})
	}
}
